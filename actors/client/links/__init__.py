"""How a client's methods reach the store: the hub, and a link to it for each calling style."""
