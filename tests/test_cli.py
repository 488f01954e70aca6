"""The command line, in real processes, against a real HTTP server."""

import json
import os
import pty
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import pytest
from support import CATHERD, HOSTED, Witness, cli, cli_json, completion, until

TEAM = """
agents:
  clerk: {handles: [job], tools: [look, refund, hang_sync, hang_async, hang_thread]}
contracts:
  job:
    objective: Work.
    input: {properties: {n: {type: integer}}}
    checks: [output.done]
"""
TOOLS = """
import asyncio, os, time
from concurrent.futures import ThreadPoolExecutor
from catherd import tool

def note(line):
    with open("witness.txt", "a") as file:
        file.write(line + "\\n")

@tool(effect="read")
def look():
    print("noise")
    os.system("echo more noise")
    note("look")
    return "\\x1b[2Jseen"

@tool(approval="args.amount > 100")
def refund(amount: float):
    note(f"pay {amount}")
    time.sleep(float(os.environ.get("LINGER", 0)))
    return "receipt"

@tool(effect="read", timeout=0.1)
def hang_sync():
    time.sleep(600)

@tool(effect="read", timeout=0.1)
async def hang_async():
    while True:
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            pass

@tool(effect="read", timeout=0.1)
async def hang_thread():
    await asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(), time.sleep, 600)
"""
DONE = completion(final_answer={"done": True})


@pytest.fixture(autouse=True)
def team(write, server):
    server.script = [completion(look={}), DONE]
    write({"team.yaml": HOSTED + TEAM, "tools.py": TOOLS})


def start(*args, **env):
    return subprocess.Popen([*CATHERD, *args], env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def test_a_run_prints_only_its_data_and_can_be_listed_and_explained():
    result = cli_json("run", "job", "--input", '{"n": 1}')
    assert {key: result[key] for key in ("status", "output", "basis", "error", "reviews", "usage")} == {
        "status": "succeeded",
        "output": {"done": True},
        "basis": "verified",
        "error": None,
        "reviews": [],
        "usage": {"input_tokens": 20, "output_tokens": 10, "model_calls": 2, "tool_calls": 1, "cost": None},
    }
    assert [(run["run_id"], run["status"]) for run in cli_json("runs")] == [(result["run_id"], "succeeded")]
    assert cli_json("show", result["run_id"][:14])["tasks"][0]["state"] == "closed"
    shown = cli("show", result["run_id"]).stdout
    assert "passed: output.done" in shown
    assert "\\u001b[2Jseen" in shown


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "jbo"], "did you mean 'job'"),
        (["run", "job", "--input", "{n: 1}"], "not valid JSON"),
        (["run", "job", "--input", '{"n": "1"}'], "input.n"),
        (["run", "job", "--input", "[" * 100_000], "nested too deeply"),
        (["run", "job", "--input", "@nothing.json"], "cannot read"),
        (["run", "job", "--source", "x"], "NAME=PATH"),
        (["run", "job", "--model", "nope:x"], "unknown provider"),
        (["run", "job", "--model", "openai:x"], "OPENAI_API_KEY is not set"),
        (["run", "job", "--team", "nowhere"], "no team.yaml"),
        (["runs", "--team", "nowhere"], "no team.yaml"),
        (["check", "--team", "tools:look"], "not a Team"),
        (["resume", "abc"], "no run 'abc'"),
        (["approve", "abc"], "no review 'abc'"),
        (["init"], "would be overwritten"),
    ],
)
def test_a_mistake_gives_a_message_and_status_2(server, args, message):
    done = cli(*args)
    assert (done.returncode, done.stdout, server.requests) == (2, "", [])
    assert message in done.stderr


def test_a_failure_gives_status_1_and_says_where(server):
    server.script = [completion(final_answer={"done": False})]
    assert cli_json("run", "job", status=1)["error"] == {
        "code": "check_failed",
        "message": "output.done is false",
        "task": "job",
        "step": "verification",
    }


def test_a_team_built_in_python_runs_too(write):
    write(
        {
            "app.py": "from catherd import *\nteam = Team([Agent('a', run=lambda t: t.input, handles=['e'])], [Contract('e')])"
        }
    )
    done = cli(
        "run",
        "--team",
        "app:team",
        "--input",
        "-",
        "--json",
        input='{"x": "中"}',
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"},
    )
    assert json.loads(done.stdout)["output"] == {"x": "中"}


def test_hung_tools_time_out_and_do_not_keep_the_process_alive(server):
    server.script = [completion(hang_sync={}, hang_async={}, hang_thread={}), DONE]
    assert cli_json("run", "job")["status"] == "succeeded"
    assert [m["content"] for m in server.requests[-1]["messages"][-3:]] == ["Failed: no result within 0.1 s"] * 3


@pytest.mark.parametrize("is_traceable", [True, False])
def test_resume_takes_over_from_a_killed_process(server, is_traceable):
    hold = threading.Event()
    server.script = lambda request: completion(look={}) if len(request["messages"]) == 2 else hold.wait(30) and DONE
    with start("run", "job") as first:
        until(lambda: len(server.requests) == 2)
        first.kill()
    hold.set()
    if not is_traceable:  # as if it had died on another machine, so that its lease has to lapse
        with sqlite3.connect(".catherd/store.db") as store:
            store.execute("UPDATE mailboxes SET worker = 'elsewhere:1:a' WHERE worker IS NOT NULL")
    [run] = cli_json("runs")
    assert (run["status"], cli_json("resume", run["run_id"])["status"]) == ("running", "succeeded")
    assert (len(server.requests), Witness().lines) == (3, ["look"])


def test_a_kill_during_a_payment_asks_and_never_pays_twice(server):
    server.script = [completion(refund={"amount": 5}), DONE]
    with start("run", "job", LINGER="10") as first:
        until(lambda: Witness().lines)
        first.kill()
    [run] = cli_json("runs")
    [review] = cli_json("resume", run["run_id"], status=3)["reviews"]
    assert [(r["id"], r["kind"]) for r in cli_json("reviews")] == [(review["id"], "in_doubt")]
    assert cli_json("settle", review["id"], "--happened", "--result", '"r-9"')["status"] == "succeeded"
    assert (Witness().lines, server.requests[-1]["messages"][-1]["content"]) == (["pay 5.0"], "r-9")


def test_an_interrupt_lets_the_payment_finish(server):
    server.script = [completion(refund={"amount": 5}), DONE]
    with start("run", "job", LINGER="0.5") as first:
        until(lambda: Witness().lines)
        first.send_signal(signal.SIGINT)
        assert first.wait() == 130
    assert (cli_json("resume", cli_json("runs")[0]["run_id"])["status"], Witness().lines) == ("succeeded", ["pay 5.0"])


def test_processes_that_share_a_store_and_a_key_or_a_review_pay_once(server):
    server.script = [completion(refund={"amount": 500}), DONE]
    runners = [start("run", "job", "--key", "k", "--json") for _ in range(4)]
    [review_id] = {json.loads(each.communicate()[0])["reviews"][0]["id"] for each in runners}
    assert "has the same input and is not finished" in cli("run", "job").stderr
    approvers = [start("approve", review_id) for _ in range(6)]
    assert sorted((each.communicate(), each.returncode)[1] for each in approvers) == [0, 2, 2, 2, 2, 2]
    assert Witness().lines == ["pay 500.0"]


def test_a_cancel_reaches_a_run_in_another_process(server):
    server.script = lambda request: time.sleep(30)
    with start("run", "job", "--json") as first:
        until(lambda: server.requests)
        assert cli_json("cancel", cli_json("runs")[0]["run_id"])["status"] == "cancelled"
        assert (json.loads(first.communicate()[0])["status"], first.returncode) == ("cancelled", 1)


def test_on_a_terminal_a_run_shows_its_tree_and_asks_in_place(server):
    server.script = [completion(refund={"amount": 500}), DONE]
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*CATHERD, "run", "job"], stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as run:
        screen = b""
        for prompt, reply in ((b"Your decision", b"edit\n"), (b"as JSON", b'{"amount": 120}\n'), (b"succeeded", b"")):
            while prompt not in screen:
                screen += os.read(ours, 65536)
            os.write(ours, reply)
        assert run.wait() == 0
    assert "✓ job (clerk)" in screen.decode()
    assert Witness().lines == ["pay 120.0"]


def test_a_run_connects_to_nothing_but_its_model(write, server):
    watched = """
        import sys
        sys.addaudithook(lambda event, args: event == "socket.connect" and print(args[1], file=open("witness.txt", "a")))
        sys.addaudithook(lambda event, args: event == "socket.getaddrinfo" and print(args[:2], file=open("witness.txt", "a")))
        from catherd.cli import run
        run()
    """
    write(
        {
            "team.yaml": HOSTED + "agents: {a: {handles: [job]}}\ncontracts: {job: {objective: Work.}}",
            "watched.py": watched,
        }
    )
    server.script = [completion(final_answer={})]
    subprocess.run([sys.executable, "watched.py", "run", "job"], check=True, capture_output=True)
    assert set(Witness().lines) == {str(server.server_address)}
