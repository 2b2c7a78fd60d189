"""The rows of a workflow's history: reading them, adding to them and dropping them."""
