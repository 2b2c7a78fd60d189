"""What the store passes on to an operation."""


def add(tx, first, *, second=0):
    [(total,)] = yield "SELECT CAST(:a AS integer) + CAST(:b AS integer)", {"a": first, "b": second}
    return total


async def test_keyword_arguments_reach_the_operation(client):
    assert await client._store.read(add, 1, second=2) == 3
    assert await client._link.write(add, 1, second=2) == 3
