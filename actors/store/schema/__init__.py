"""The stored format: each version's tables, the migrations between them, and the JSON in them."""
