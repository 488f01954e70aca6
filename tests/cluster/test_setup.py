"""Getting onto a cluster: migrations, moving a store, secrets, TLS, and what Redis shares."""

import asyncio
import json
import os
import subprocess
from urllib.request import urlopen

import pytest
import servers
from fleet import FILES
from providers import final
from support import CATHERD, cli, solo, use

from catherd import Agent, Contract, StoreError, Team, UsageError, built_in, tool
from catherd.stream import Text
from catherd.testing import answer, call


def test_processes_that_start_at_once_migrate_once(store, write):
    write(FILES)
    starting = [subprocess.Popen([*CATHERD, "runs"], stdout=subprocess.DEVNULL) for _ in range(5)]
    assert [each.wait() for each in starting] == [0] * 5


async def test_a_waiting_run_moves_to_postgres_and_cannot_go_on_in_both(store, monkeypatch):
    def made(**more):
        return solo(call("pay"), answer(), tools=[tool(lambda: paid.append(1), name="pay", approval=True)], team=more)

    paid, embedded = [], made(store=".catherd/store.db")
    [review] = (await embedded.run("job")).reviews
    assert "Copied 1 runs" in cli("copy-store").stdout
    with pytest.raises(StoreError, match="copied to PostgreSQL"):
        await embedded.approve(review.id)
    assert ((await made().approve(review.id)).status, (await made().run("job")).status, paid) == (
        "succeeded",
        "waiting",
        [1],
    )
    assert "not empty" in cli("copy-store").stderr
    assert "shows only how things stood" in cli("runs", env=os.environ | {"CATHERD_STORE": ".catherd/store.db"}).stderr


def test_secrets_come_from_files_and_from_vault(write, monkeypatch):
    with servers.Vault() as vault:
        vault.put("secret/team", FROM_VAULT="a", BOTH="vault")
        write({"mounted/FROM_FILE": "b\n", "mounted/BOTH": "file", "mounted/VAULT_TOKEN": servers.PASSWORD})
        monkeypatch.setenv("CATHERD_SECRETS", "mounted, vault:secret/team")
        monkeypatch.setenv("VAULT_ADDR", vault.env["VAULT_ADDR"])
        with pytest.raises(UsageError, match="CERTIFICATE_VERIFY_FAILED"):
            Team()
        monkeypatch.setenv("VAULT_CACERT", vault.env["VAULT_CACERT"])
        assert [Team().env[name] for name in ("FROM_VAULT", "FROM_FILE", "BOTH")] == ["a", "b", "vault"]


def test_every_service_can_be_reached_over_tls_and_no_error_shows_a_password(fleet, postgres, rabbit, redis):
    urls = {
        "CATHERD_STORE": os.environ["CATHERD_STORE"].replace("disable", f"verify-full&sslrootcert={postgres.cert}"),
        "CATHERD_BROKER": f"amqps://catherd:{servers.PASSWORD}@127.0.0.1:{rabbit.tls_port}/?cafile={rabbit.cert}",
        "CATHERD_REDIS": f"rediss://:{servers.PASSWORD}@127.0.0.1:{redis.tls_port}?ssl_ca_certs={redis.cert}",
    }
    [worker] = fleet.start("--port", port := servers.free_port(), **urls)
    done = cli("run", "check", "--stream", env=os.environ | urls)
    assert (done.returncode, "without Redis" in done.stderr + worker.log.read_text()) == (0, False)
    assert all(json.load(urlopen(f"http://127.0.0.1:{port}/ready")).values())
    for name, server in (("CATHERD_STORE", postgres), ("CATHERD_BROKER", rabbit)):
        told = cli("worker", env=os.environ | {name: urls[name].replace(str(server.cert), str(redis.cert))}).stderr
        assert ("CERTIFICATE_VERIFY_FAILED" in told, servers.PASSWORD in told) == (True, False), told


async def test_processes_share_a_models_limit_the_cache_and_live_text(cluster, provider):
    async def script(body):
        await asyncio.sleep(0.05)
        return final(n=1)

    def made():
        contract = Contract("job", objective="Work.", cache=True)
        return Agent("a").team(contract, models={"default": provider.settings(concurrency=1)})

    provider.script = script
    async with made() as one, made() as two:
        await asyncio.gather(*(team.run("job", {"n": n}) for team in (one, two) for n in range(4)))
        assert (provider.busiest, len(provider.requests)) == (1, 4)
        events = two.follow(run_id := await one.submit("job"))
        first = asyncio.ensure_future(anext(events))
        await asyncio.sleep(0.2)
        await one.resume(run_id)
        await first
        assert "".join([event.text async for event in events if isinstance(event, Text)]) == '{"n": 1}'


async def test_a_named_query_on_postgres(postgres, monkeypatch):
    monkeypatch.setenv("SHOP", url := postgres.database())
    servers.sql(url, "CREATE TABLE orders AS SELECT 'A1' AS id, 2.50 AS total, date '2027-01-04' AS day")
    shop = {"database": "${{ env.SHOP }}"}
    find = built_in("query", "find", sql="SELECT total, day::text FROM orders WHERE id = :id AND day >= :day", **shop)
    found, none = await use(find, *({"id": id, "day": "2027-01-01"} for id in ("A1", "' OR ''='")))
    assert (found.result["rows"], none.result["rows"]) == ([{"total": 2.5, "day": "2027-01-04"}], [])
    assert "`effect: once`" in (await use(built_in("query", "drop", sql="DELETE FROM orders", **shop), {}))[0].error


async def test_the_readers_of_the_journal_work_on_postgres(store):
    async with solo(answer(), checks=["has(input.ok)"]) as team:
        good, _ = await team.run("job", {"ok": 1}, session="s"), await team.run("job")
        assert ((await team.replay(good.run_id)).divergence, (await team.fork(good.run_id, "job")).basis) == (
            None,
            "verified",
        )
        assert ([row.now.model_calls for row in await team.cost()], len(await team.failures())) == ([5], 1)
        assert (await team.erase("s"), await team.prune(0), await team.runs()) == (2, 1, [])
