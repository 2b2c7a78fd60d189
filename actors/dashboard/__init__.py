"""The live dashboard: what the whole cluster is doing, what is stuck, and why."""

from actors.dashboard.app import run_dashboard

__all__ = ["run_dashboard"]
