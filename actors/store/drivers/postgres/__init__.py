"""The driver for PostgreSQL. Only `errors` can be imported without psycopg."""
