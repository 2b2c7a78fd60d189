"""Tests of actors.tasks: declaring tasks, binding calls and converting values."""
