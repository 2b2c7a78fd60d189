"""PostgreSQL over TLS, as it is reached in production."""

import trio
import trustme

import actors
from actors.load.relay import open_relay
from tests.support.connections import sql
from tests.support.postgres import HOST, Cluster
from tests.support.waiting import result


@actors.task
async def echo(text: str) -> str:
    return text


async def test_large_jobs_and_a_restart_over_tls(postgres_installed, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "root.pem")
    texts = [str(n) * 3**n for n in range(13)]
    with Cluster({"fsync": "off"}) as cluster:
        cluster.serve_tls(authority.issue_cert(HOST).private_key_and_cert_chain_pem.bytes())
        url = f"{cluster.create_database()}?sslmode=verify-full&sslrootcert={tmp_path}/root.pem"
        async with actors.open_client(url) as client, actors.open_worker(client, [echo]):
            jobs = await client.enqueue_many(map(echo.bind, texts))
            await trio.to_thread.run_sync(cluster.restart)
            jobs += await client.enqueue_many(map(echo.bind, texts))
            assert [await result(job) for job in jobs] == texts * 2
            assert set(sql(url, "SELECT ssl FROM pg_stat_ssl")) == {(True,)}


async def test_the_relay_of_load_tests_keeps_the_name_that_tls_checks(postgres_installed, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "root.pem")
    with Cluster({"fsync": "off"}) as cluster:
        cluster.serve_tls(authority.issue_cert("localhost").private_key_and_cert_chain_pem.bytes())
        url = cluster.url.replace(HOST, "localhost")
        with open_relay(f"{url}?sslmode=verify-full&sslrootcert={tmp_path}/root.pem") as relay:
            async with actors.open_client(relay.url) as client:
                assert str(cluster.port) not in client.location
                assert await client.find() == []
