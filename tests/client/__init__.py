"""Tests of actors.client."""
