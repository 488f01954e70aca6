"""The store under trouble, and the leases that fence its writers."""

import asyncio
import os
import resource
import signal
import sqlite3
import stat
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from support import CATHERD, HOSTED, Witness, cli, cli_json, completion, solo, until

from catherd import StoreError, tool
from catherd.store import migrations, sqlite
from catherd.testing import answer, call

STORE = ".catherd/store.db"
TEAM = "agents: {a: {handles: [job], tools: [pay]}}\ncontracts: {job: {objective: Work.}}"
TOOLS = "from catherd import tool\n@tool\ndef pay(note: str):\n    print('pay', file=open('witness.txt', 'a'), flush=True)\n"


async def test_a_locked_store_is_a_clear_error_with_no_effect_started_and_nothing_lost(monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_WAIT", 0.1)

    def lock_then_pay(talk):
        if len(team.model.requests) == 1:
            other.execute("BEGIN IMMEDIATE")
        return call("pay")

    paid = []
    team = solo(lock_then_pay, answer(), tools=[tool(lambda: paid.append(1), name="pay")])
    run_id = await team.submit("job")
    with closing(sqlite3.connect(STORE)) as other:
        with pytest.raises(StoreError, match="locked by another process"):
            await team.resume(run_id)
        assert paid == []
        other.execute("UPDATE mailboxes SET due = 0 WHERE due IS NOT NULL")  # spares the test the lease's wait
        other.commit()
    assert ((await team.resume(run_id)).status, paid) == ("succeeded", [1])


def test_a_full_disk_is_a_clear_error_with_no_effect_started_and_nothing_lost(write, server):
    write({"team.yaml": HOSTED + TEAM, "tools.py": TOOLS})
    server.script = [completion(pay={"note": "x" * 2_000_000}), completion(final_answer={})]
    done = cli("run", "job", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000)))
    assert (done.returncode, Witness().lines) == (1, [])
    assert "full" in done.stderr
    assert (cli_json("resume", cli_json("runs")[0]["run_id"])["status"], Witness().lines) == ("succeeded", ["pay"])


def test_a_frozen_worker_that_wakes_up_cannot_act(write, server):
    write({"team.yaml": HOSTED + TEAM, "tools.py": TOOLS})

    def script(request):
        if len(server.requests) == 1:
            os.kill(frozen.pid, signal.SIGSTOP)
            os.waitpid(frozen.pid, os.WUNTRACED)  # its other threads run on until the signal is taken
            return completion(pay={"note": "from the frozen worker"})
        return completion(pay={"note": "fresh"}) if len(request["messages"]) == 2 else completion(final_answer={})

    server.script = script
    with subprocess.Popen([*CATHERD, "run", "job"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as frozen:
        try:
            until(lambda: server.requests)
            assert cli_json("resume", cli_json("runs")[0]["run_id"])["status"] == "succeeded"
        finally:
            os.kill(frozen.pid, signal.SIGCONT)
    assert (frozen.returncode, Witness().lines) == (0, ["pay"])


async def test_a_slow_tool_keeps_its_lease(monkeypatch):
    monkeypatch.setattr("catherd.bus.bus.LEASE", 0.9)

    @tool(effect="read")
    async def slow():
        ran.append(1)
        await asyncio.sleep(2)

    ran = []
    first, second = (solo(call("slow"), answer(), tools=[slow]) for _ in range(2))
    results = await asyncio.gather(first.run("job", key="k"), second.run("job", key="k"))
    assert ([result.status for result in results], ran) == (["succeeded"] * 2, [1])


async def test_a_store_is_migrated_forward_and_a_newer_one_is_refused(monkeypatch):
    team = solo(answer())
    result = await team.run("job")
    assert stat.S_IMODE(os.stat(STORE).st_mode) == 0o600
    Path("next.sql").write_text("ALTER TABLE runs ADD COLUMN added TEXT;")
    with monkeypatch.context() as upgrade:
        upgrade.setitem(migrations.MIGRATIONS, "999_next", Path("next.sql"))
        assert await team.result(result.run_id) == result
    with pytest.raises(StoreError, match="upgrade catherd"):
        await team.runs()


async def test_a_file_that_is_not_a_store_is_left_alone():
    Path("notes.txt").write_text("my notes " * 100)
    with pytest.raises(StoreError, match="not a database"):
        await solo(answer(), team={"store": "notes.txt"}).run("job")
    assert Path("notes.txt").read_text() == "my notes " * 100


async def test_storage_grows_in_line_with_the_steps():
    async def stored(steps):
        script = [call("next", n=n) for n in range(steps)]
        team = solo(
            *script, answer(), tools=[tool(lambda n: n, name="next", effect="read")], limits={"model_calls": 500}
        )
        return sum(len(record.body) for record in await team.records((await team.run("job")).run_id))

    assert await stored(400) < 4.2 * await stored(100)
