"""Small things that several packages share. None is public."""
