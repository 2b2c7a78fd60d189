"""What earlier releases have stored, and what later ones will have to read.

The expected values are literals. When one of these tests fails, change the code and not the
literal, or else add a version of the tables.
"""
