"""Tests of actors.store and its drivers."""
