"""Connections of another program that shares the database."""

import contextlib
import sqlite3

import psycopg


def is_postgres(url):
    return url.startswith("postgresql:")


def connect(url):
    """A plain synchronous connection, closed with its `with` block and never committed by it."""
    if is_postgres(url):
        return contextlib.closing(psycopg.connect(url))
    return contextlib.closing(sqlite3.connect(url, timeout=30, check_same_thread=False))


def sql(url, statement):
    """Run one statement and commit. The rows, if it gives any."""
    with connect(url) as connection:
        cursor = connection.execute(statement)
        rows = cursor.fetchall() if cursor.description else None
        connection.commit()
        return rows
