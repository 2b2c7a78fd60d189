"""Snapshots, and why jobs wait. It reads what a claim would, and changes nothing."""
