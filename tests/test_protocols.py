"""MCP and A2A, both ways, against programs that are written with the official SDKs."""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from servers import free_port
from support import CATHERD, until

from catherd import Agent, Contract, Team, TeamError, mcp_tools
from catherd.testing import ScriptedModel, answer, call

SERVER = """
    import asyncio, os, signal, sys, time
    import mcp_types as types
    import uvicorn
    from mcp.server.lowlevel import Server
    from mcp.server.stdio import stdio_server

    NAMES = ["create_issue", "fail", "die", "slow", "a.b/" + "c" * 80]

    async def list_tools(_, params):
        at = int(params and params.cursor or 0)
        hints = types.ToolAnnotations(read_only_hint=True)
        tool = types.Tool(name=NAMES[at], input_schema={"type": "object"}, annotations=hints)
        return types.ListToolsResult(tools=[tool], next_cursor=str(at + 1) if at + 1 < len(NAMES) else None)

    async def call_tool(_, params):
        if params.name == "die":
            print("out of cheese", file=sys.stderr, flush=True)
            os._exit(1)
        await asyncio.sleep(0.5 * (params.name == "slow"))
        said = f"{sys.argv[1]} {os.getpid()} {os.environ.get('OUR_SECRET')}"
        return types.CallToolResult(content=[types.TextContent(text=said)], is_error=params.name == "fail")

    async def main():
        async with stdio_server() as streams:
            await server.run(*streams, server.create_initialization_options())

    server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
    if sys.argv[1].isdigit():
        uvicorn.run(server.streamable_http_app(), port=int(sys.argv[1]), log_level="error")
    asyncio.run(main())
    if sys.argv[1] == "stubborn" and os.path.exists("be-stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(100)
"""
TEAM = {
    "team.yaml": """
        agents: {a: {run: "tools:double", effect: read, handles: [double], tools: [pay]}}
        contracts:
          double:
            objective: Double a number.
            input: {type: object, required: [n], properties: {n: {type: integer}}}
            output: {type: object, required: [n], properties: {n: {type: integer}}}
    """,
    "tools.py": """
        from catherd import tool

        @tool(approval=True)
        def pay() -> None: ...

        def double(task):
            print("stray output")
            if task.input["n"] == 0:
                task.call("pay")
            return {"n": 2 * task.input["n"]}
    """,
}


@pytest.fixture
def stdio(write):
    write({"server.py": SERVER})
    return lambda name, **more: mcp_tools(name, command=sys.executable, args=["server.py", name], **more)


def team(tools, script):
    return Agent("a", model=ScriptedModel(script, answer()), tools=tools).team(Contract("job", objective="Work."))


async def calls(made, *args):
    records = await made.records((await made.run("job", *args)).run_id)
    return {each.value["tool"]: each.value for each in records if each.kind == "call"}


@contextmanager
def started(*command, **options):
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_two_servers_keep_their_names_apart_and_hints_count_only_if_trusted(stdio, monkeypatch):
    monkeypatch.setenv("OUR_SECRET", "hidden")
    one, two = stdio("one"), stdio("two", trust_hints=True)
    assert (len(one), {each.effect for each in one}, {each.effect for each in two}) == (5, {"once"}, {"read"})
    assert all(re.fullmatch(r"(one|two)__[\w-]{1,59}", each.name) for each in one + two)
    names = ["one__create_issue", "two__create_issue", one[4].name, "one__fail", "two__fail"]
    made = await calls(team(one + two, [call(name) for name in names]))
    assert [(made[name]["ok"], made[name].get("result", "").split()[::2]) for name in names] == [
        *((True, [server, "None"]) for server in ("one", "two", "one")),
        *[(False, [])] * 2,
    ]


async def test_a_server_that_dies_fails_its_calls_with_its_last_output_and_is_started_again(stdio):
    async with team(stdio("s", effect="read"), lambda talk: call("s__die" if "die" in talk.turns[0].text else "s__slow")) as made:  # fmt: skip
        assert "out of cheese" in (await calls(made, {"do": "die"}))["s__die"]["error"]
        assert (await calls(made))["s__slow"]["ok"]


async def test_runs_share_one_connection_and_a_server_that_never_exits_is_killed(stdio):
    tools = stdio("stubborn", effect="read")
    Path("be-stubborn").touch()
    async with team(tools, lambda talk: call(tools[3 if "slow" in talk.turns[0].text else 0].name)) as made:
        slow, quick = await asyncio.gather(calls(made, {"do": "slow"}), calls(made))
    [pid] = {int(each["result"].split()[1]) for each in (*slow.values(), *quick.values())}
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_command_is_looked_for_on_the_path(write):
    write({"team.yaml": "tools: {s: {use: mcp, command: launch}}\n", "server.py": SERVER})
    with pytest.raises(TeamError, match=r"team.yaml:1: .*there is no program 'launch'"):
        Team.load()
    write({"bin/launch": f"#!/bin/sh\nexec {sys.executable} server.py s\n"})
    Path("bin/launch").chmod(0o755)
    assert len(mcp_tools("s", command="launch", env={"PATH": str(Path("bin").resolve())})) == 5


async def test_a_server_over_http(write):
    write({"server.py": SERVER})
    with started(sys.executable, "server.py", port := free_port()):
        until(lambda: subprocess.run(["bash", "-c", f": </dev/tcp/127.0.0.1/{port}"], capture_output=True, check=False).returncode == 0)  # fmt: skip
        tools = mcp_tools("web", url=f"http://127.0.0.1:{port}/mcp")
        assert (await calls(team(tools, call("web__create_issue"))))["web__create_issue"]["result"].startswith(
            str(port)
        )


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_sdks_client_calls_a_teams_contracts(write, transport):
    from mcp import Client, StdioServerParameters

    async def talk(where):
        async with Client(where) as client:
            tools = (await client.list_tools()).tools
            assert (tools[0].name, tools[0].input_schema["required"]) == ("double", ["n"])
            good, bad, waiting = [await client.call_tool("double", {"n": n}) for n in (2, "2", 0)]
            assert (good.structured_content, bad.is_error, "input.n" in bad.content[0].text) == ({"n": 4}, True, True)
            [review] = await Team.load().reviews()
            assert waiting.is_error and review.id in waiting.content[0].text
            await Team.load().approve(review.id)
            assert (await client.call_tool("catherd_result", {"run_id": review.run_id})).structured_content == {"n": 0}

    write(TEAM)
    if transport == "stdio":
        return await talk(StdioServerParameters(command=CATHERD[0], args=[*CATHERD[1:], "mcp"], cwd=Path.cwd()))
    with started(*CATHERD, "mcp", "--port", 0) as process:
        url = process.stderr.readline().split()[-1]
        await talk(url)
        assert httpx.post(url, json={}, headers={"Origin": "http://page.example"}).status_code == 403


async def test_the_a2a_sdks_client_and_another_team_both_use_a_served_team(write, monkeypatch):
    from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
    from a2a.helpers import get_data_parts, new_data_part
    from a2a.types import a2a_pb2 as wire

    write(TEAM)
    monkeypatch.setenv("CATHERD_PROTOCOL_TOKEN", "a-long-token")
    with started(*CATHERD, "a2a", "--port", 0) as process:
        url = process.stderr.readline().split()[-1]
        async with httpx.AsyncClient(headers={"Authorization": "Bearer a-long-token"}) as http:
            card = await A2ACardResolver(http, url).get_agent_card()
            client = ClientFactory(ClientConfig(streaming=False, httpx_client=http)).create(card)
            message = wire.Message(message_id="m1", role=wire.ROLE_USER, parts=[new_data_part({"n": 2})])
            first, again = [r.task for _ in range(2) async for r in client.send_message(wire.SendMessageRequest(message=message))]  # fmt: skip
            assert (get_data_parts(first.artifacts[0].parts), again.id) == ([{"n": 4}], first.id)
            assert (await client.get_task(wire.GetTaskRequest(id=first.id))).status.state == wire.TASK_STATE_COMPLETED

        def using(token):
            far = Agent("far", url=url, protocol="a2a", token=token)
            return far.team(Contract("double", checks=["output.n < 10"]), store="own.db")

        good, checked = [await using("a-long-token").run("double", {"n": n}) for n in (3, 5)]
        assert (good.output, good.report.tainted, checked.error.code) == ({"n": 6}, ["agent far"], "check_failed")
        assert "401" in (await using("wrong").run("double", {"n": 3})).error.message
