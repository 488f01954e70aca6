"""The walls, tried from inside, on each back end that works here."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import servers
from support import HOSTED, ModelServer, cli, cli_json, completion, solo, use

from catherd import Sandbox, Team, UsageError, built_in
from catherd.testing import ScriptedModel, answer, call
from catherd.tools.sandbox import backends, run_python, run_shell
from catherd.tools.sandbox.job import Job


def available(name):
    if name == "docker" and not (os.environ.get("DOCKER_HOST") or Path("/var/run/docker.sock").exists()):
        pytest.skip("no Docker engine")
    if reason := backends.BACKENDS[name].lacks(Job("python", "", Sandbox())):
        (pytest.skip if name in ("docker", "podman") else servers.missing)(f"{name}: {reason}")
    return name


@pytest.fixture(params=backends.BACKENDS)
def backend(request):
    return available(request.param)


@pytest.fixture
def bubblewrap():
    return available("bubblewrap")


async def python(backend, *codes, sources=None, **walls):
    tool = built_in("run_python", sandbox={"backend": backend, **walls})
    return await use(tool, *({"code": code} for code in codes), sources=sources)


async def test_code_reads_its_sources_and_keeps_its_files_between_calls(backend, write):
    write({"kb/a.md": "alpha"})
    first = "f = open('out.txt', 'w')\nf.write(open('/sources/kb/a.md').read())\nf.close()"
    calls = await python(backend, first, "print(open('out.txt').read())", sources={"kb": "kb/*.md"})
    assert (calls[0].result["files"], calls[1].result["stdout"]) == (["out.txt"], "alpha\n")
    assert calls[1].resources["sandbox"] == backend


async def test_code_cannot_read_outside_its_grant_or_change_a_source(backend, write, tmp_path):
    write({"kb/a.md": "alpha", "kb/b.txt": "hidden", ".env": "KEY=hidden"})
    paths = [tmp_path / ".env", tmp_path / "kb/b.txt", "/sources/kb/b.txt", f"/sources/../{tmp_path}/.env"]
    codes = [f"print(open({str(path)!r}).read())" for path in paths] + ["open('/sources/kb/a.md', 'w').write('x')"]
    calls = await python(backend, *codes, sources={"kb": "kb/*.md"})
    assert [each.ok for each in calls] == [False] * 5
    assert (tmp_path / "kb/a.md").read_text() == "alpha"


async def test_code_sees_nothing_of_the_environment(backend, monkeypatch):
    monkeypatch.setenv("OUR_SECRET", "hidden")
    codes = ["import os\nprint(os.environ)", "print(open('/proc/1/environ').read())", "print(1 + 1)"]
    calls = await python(backend, *codes)
    assert "hidden" not in repr(calls) and calls[2].result["stdout"] == "2\n"


async def test_code_cannot_open_a_connection(backend):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        [made] = await python(backend, f"import socket\nsocket.create_connection({ours.getsockname()}, 2)")
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()
    assert not made.ok


@pytest.mark.parametrize(
    ("code", "walls", "said"),
    [
        ("while True: pass", {"time": 0.5}, "limit of 0.5 s"),
        ("x = []\nwhile True: x.append(str(len(x)) * 10**6)", {"memory": "100MB"}, "(?i)memory"),
        ("while True: print('x' * 1000)", {"output": "10KB"}, "10,000 bytes of output"),
        ("f = open('big', 'w')\nwhile True: f.write('x' * 10**5)", {"disk": "1MB"}, "(?i)space|limit"),
    ],
    ids=["time", "memory", "output", "disk"],
)
async def test_code_is_stopped_at_its_limits(backend, code, walls, said):
    [made] = await python(backend, code, **walls)
    assert re.search(said, made.error)


async def test_processes_are_limited_and_none_outlives_the_call(bubblewrap):
    mark = f"9{time.time_ns()}"
    outcome = await run_shell(f"for n in $(seq 30); do setsid sleep {mark} & done; wait", processes=8, time=0.5)
    assert "fork" in outcome.stderr
    assert subprocess.run(["pgrep", "-f", f"sleep {mark}"], check=False).returncode == 1


async def test_memory_is_counted_over_all_processes(bubblewrap):
    code = "import os, time\nos.fork(); os.fork()\nx = b'x' * 60_000_000\ntime.sleep(5)"
    assert (await run_python(code, memory="120MB")).stopped == "memory"


async def test_a_link_in_the_scratch_folder_brings_nothing_out(bubblewrap, write, tmp_path):
    write({"secret.txt": "hidden"})
    assert (await run_shell(f"ln -s {tmp_path}/secret.txt link; mkfifo pipe; echo a > real")).files == {"real": b"a\n"}


async def test_with_no_back_end_nothing_is_run(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match="apt install bubblewrap"):
        await solo(call("run_shell", command="true"), tools=["run_shell"]).run("job")


async def test_sandbox_time_counts_against_the_session(bubblewrap):
    team = solo(call("run_python", code="while True: pass"), answer(), tools=["run_python"], team={"limits": {"session": {"cpu": 0.3}}})  # fmt: skip
    told = []
    for _ in range(2):
        await team.run("job", session="s")
        told.append(team.model.requests[-1].turns[-1].text)
    assert ["CPU time that the budget left" in told[0], told[1].startswith("Refused")] == [True, True]


OWN = """
    import os
    from urllib.request import urlopen
    from catherd import tool

    def peek(url: str) -> dict:
        try:
            status = urlopen(url, b'{"messages": []}', 5).status
        except OSError as error:
            status = getattr(error, "code", None)
        return {"status": status, "secret": os.environ.get("OUR_SECRET"), "env_file": os.path.exists("/team/.env")}
"""


@pytest.mark.parametrize("is_listed", [True, False])
async def test_a_users_own_tool_reaches_only_its_listed_hosts(bubblewrap, write, server, monkeypatch, is_listed):
    monkeypatch.setenv("OUR_SECRET", "hidden")
    hosts = [f"127.0.0.1:{server.server_port}"] * is_listed
    team = f"""
        tools: {{peek: {{run: "own:peek", effect: read, sandbox: {{hosts: {hosts}}}}}}}
        agents: {{a: {{handles: [job], tools: [peek]}}}}
        contracts: {{job: {{objective: Work.}}}}
    """
    write({"own.py": OWN, ".env": "A=1", "team.yaml": team})
    with ModelServer() as other:
        server.script = other.script = [{}]
        model = ScriptedModel(call("peek", url=server.url), call("peek", url=other.url), answer())
        await Team.load(models={"default": model}).run("job")
    statuses = (200, 403) if is_listed else (None, None)
    assert [json.loads(turn.text) for turn in model.requests[-1].turns[2::2]] == [
        {"status": status, "secret": None, "env_file": False} for status in statuses
    ]
    assert (len(server.requests), other.requests) == (int(is_listed), [])


def test_artifacts_and_the_audit_trail_on_the_command_line(bubblewrap, write, server):
    write(
        {"team.yaml": HOSTED + "agents: {a: {handles: [job], tools: [run_shell]}}\ncontracts: {job: {objective: Go.}}"}
    )
    server.script = [
        completion(run_shell={"command": "mkdir d; echo hi > d/a.txt"}, sql={}),
        completion(final_answer={}),
    ]
    run_id = cli_json("run", "job")["run_id"]
    cli("artifacts", run_id, "--save", "saved")
    assert Path("saved/job/d/a.txt").read_text() == "hi\n"
    trail = {each["tool"]: each for each in cli_json("calls", run_id)}
    assert (trail["sql"]["refused"], trail["run_shell"]["agent"], "cpu" in trail["run_shell"]["resources"]) == (True, "a", True)  # fmt: skip


def test_a_team_that_uses_no_such_tool_imports_none_of_them():
    code = """
import sys
from catherd import Agent, Contract
from catherd.testing import ScriptedModel, answer
assert Agent("a", model=ScriptedModel(answer())).run_sync(Contract("job", objective="Work.")).basis == "verified"
heavy = "catherd.tools.sandbox catherd.tools.web catherd.tools.sql mcp a2a pydantic_monty duckdb smtplib opentelemetry"
print([name for name in heavy.split() if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
