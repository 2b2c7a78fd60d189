"""Tests of the `actors` command."""
