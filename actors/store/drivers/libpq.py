"""PostgreSQL URLs, as psycopg takes them."""

import re

# With the name of a driver, as SQLAlchemy writes it.
POSTGRES_URL = re.compile(r"postgres(?:ql)?(\+\w+)?://")


def for_libpq(url: str) -> str:
    """Give psycopg nothing else: it refuses a driver's name, in an error that quotes the URL."""
    if not (scheme := POSTGRES_URL.match(url)):
        return url
    url = f"postgresql://{url[scheme.end() :]}"
    # That is asyncpg's name for the option.
    return re.sub(r"(?<=[?&])ssl=", "sslmode=", url) if scheme[1] == "+asyncpg" else url
