"""SQL that is written once, and its translation for each database."""
