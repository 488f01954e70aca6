"""Workers that die, freeze, drain and are replaced."""

import json
import signal
import time
from pathlib import Path
from urllib.request import urlopen

import pytest
import servers
from fleet import TEAM
from support import Witness, cli, cli_json, until

from catherd import Team
from catherd.spec.threads import block


def submit(name, **input):
    return block(Team.load().submit(name, input))


def ended(run_id, seconds=60):
    team = Team.load()
    return until(lambda: (found := block(team.result(run_id))).status != "running" and found, seconds)


def beginnings(count):
    """The process and the time of each start of the waiting tool, once there are so many."""
    until(lambda: len(Witness().lines) >= count, 60)
    return [(int(line.split()[2]), float(line.split()[3])) for line in Witness().lines]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_task_of_a_lost_worker_moves_on(fleet, how):
    workers, run_id = fleet.start(count=2), submit("slowly")
    [(first, _)] = beginnings(1)
    lost, at = next(each for each in workers if each.pid == first), time.time()
    lost.send_signal(how)
    second, then = beginnings(2)[1]
    print(f"it moved on after {then - at:.1f} s")
    Path("go").touch()
    lost.send_signal(signal.SIGCONT)
    assert ended(run_id).output["pid"] == second != first


@pytest.mark.parametrize("broker", ["rabbit", "rabbit4"])
def test_a_tool_that_outlasts_the_brokers_ack_timeout_finishes_once(fleet, request, monkeypatch, broker):
    monkeypatch.setenv("CATHERD_BROKER", request.getfixturevalue(broker).url())
    fleet.start("--port", port := servers.free_port())
    result = cli_json(
        "run", "order", "--input", json.dumps({"key": "a", "n": 1, "seconds": servers.Rabbit.ACK_TIMEOUT + 2})
    )
    assert (result["status"], Witness().lines) == ("succeeded", ["paid a 1"])
    assert json.load(urlopen(f"http://127.0.0.1:{port}/ready")) == {"working": True, "store": True, "broker": True}
    assert "catherd_worker_hints_total 1" in urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()


def test_a_worker_takes_only_its_own_agents_and_drains_when_it_is_told_to_stop(fleet):
    fleet.start("--agent", "checker")
    run_id = cli("run", "order", "--detach", "--input", '{"key": "a", "n": 1, "seconds": 1.5}').stdout.strip()
    until(lambda: "order/pay" in block(Team.load().trace(run_id)).tasks)
    assert not any(record.kind == "effect" for record in block(Team.load().records(run_id)))
    [cashier] = fleet.start("--agent", "cashier")
    until(lambda: any(record.kind == "effect" for record in block(Team.load().records(run_id))))
    cashier.terminate()
    assert (cashier.wait(30), Witness().lines, ended(run_id).status) == (0, ["paid a 1"], "succeeded")


def test_a_task_that_keeps_killing_workers_is_quarantined(fleet):
    workers = fleet.start(count=4)
    assert ended(submit("die")).error.code == "quarantined"
    assert sum(each.poll() is None for each in workers) == 1


def test_a_run_in_flight_finishes_on_the_definition_that_it_began_with(fleet, write):
    [old], first = fleet.start("--drain", 0), submit("slowly")
    beginnings(1)
    write({"team.yaml": TEAM.replace("version: 1", "version: 2")})
    [new], second = fleet.start(), submit("slowly")
    old.terminate()
    old.wait(30)
    Path("go").touch()
    assert [ended(each).output for each in (first, second)] == [{"version": n, "pid": new.pid} for n in (1, 2)]
