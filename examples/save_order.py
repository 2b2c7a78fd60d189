"""Save an order and the job that sends its receipt in one transaction: both or neither.

    python examples/save_order.py [--db PATH]

`save_order` is ordinary synchronous code, as in a Django or Flask view. It places two orders,
of which the second is rolled back. A worker then sends exactly one receipt.
"""

import argparse
import sqlite3
from contextlib import closing

import trio

import actors

ORDERS = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, email TEXT NOT NULL, cents INTEGER)
"""


class CardDeclined(Exception):
    pass


@actors.task(name="send_receipt")
async def send_receipt(order_id: int, email: str) -> None:
    print(f"receipt for order {order_id} sent to {email}")


def save_order(connection: sqlite3.Connection, email: str, cents: int) -> int:
    with connection:  # Commits at the end, or rolls back on an exception.
        insert = "INSERT INTO orders (email, cents) VALUES (?, ?)"
        order_id = connection.execute(insert, (email, cents)).lastrowid
        assert order_id is not None
        actors.enqueue_on(connection, [send_receipt.bind(order_id, email)])
        if cents > 100_00:
            raise CardDeclined
    return order_id


async def migrate(db: str) -> None:
    """Opening a client creates the tables that `enqueue_on` needs, as `actors migrate` does."""
    async with actors.open_client(db):
        pass


async def work(db: str) -> None:
    async with actors.open_client(db) as client, actors.open_worker(client, [send_receipt]):
        await client.wait_idle()


def main() -> None:
    parser = argparse.ArgumentParser(description="Save an order and its job together.")
    parser.add_argument("--db", default="shop.db", help="an SQLite file; default: %(default)s")
    db = parser.parse_args().db

    trio.run(migrate, db)
    with closing(sqlite3.connect(db)) as connection:
        connection.execute(ORDERS)
        for email, cents in [("ada@example.com", 25_00), ("bob@example.com", 900_00)]:
            try:
                print(f"order {save_order(connection, email, cents)} saved for {email}")
            except CardDeclined:
                print(f"card declined for {email}: no order and no job")
    trio.run(work, db)


if __name__ == "__main__":
    try:
        main()
    except actors.ActorsError as error:
        raise SystemExit(f"error: {error}") from None
