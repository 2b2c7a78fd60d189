"""The actors that make up a worker. `wiring` shows how they are joined."""
