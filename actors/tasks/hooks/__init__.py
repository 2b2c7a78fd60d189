"""The cattrs hooks for each family of types. A writer gives JSON data, and a reader takes it."""
