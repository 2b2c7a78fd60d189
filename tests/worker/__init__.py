"""Tests of actors.worker."""
