"""Tests of actors.model. None needs a database."""
