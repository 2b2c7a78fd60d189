"""Tests of what is built on the public interface: dashboard, load tests, integrations."""
