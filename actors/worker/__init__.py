"""Workers, and the actors that make one up. `wiring` shows how they are joined."""
