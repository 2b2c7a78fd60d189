"""What an attempt has as it runs, wherever its handler is. Workflows need no more of it."""
