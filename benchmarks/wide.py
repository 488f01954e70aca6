"""Each feature at a usual size and at ten times that, against a zero-latency model. Name some to run only those.

A cost for each unit that grows with the size is a fault. Every case runs in a process of its own, and checks its result.
"""

import asyncio
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from model_server import serving

sys.path.append(str(Path(__file__).resolve().parent / "contestants"))

import with_catherd
from job import KEY, MODEL

from catherd import Agent, Contract, Step, Team, Workflow, built_in, tool

CATHERD = [sys.executable, "-m", "catherd"]
CASES = {}


def case(unit, *sizes):
    """A case prepares, yields, and then does the work that is timed."""
    return lambda function: CASES.setdefault(function.__name__, (function, unit, sizes))[0]


def desk(latency=0, **more):
    return with_catherd.team(f"{os.environ['MODELS']}/{latency}/v1", "store.db", calls=10**6, **more)


def prompt(calls):
    return {"prompt": f"Start at 0 and stop at {calls}."}


async def research(team, calls):
    assert (await team.run("as_researcher", prompt(calls))).output.value == calls


@case("step", 100, 1000)
async def long_task(size):
    async with desk() as team:
        await research(team, 1)
        yield
        await research(team, size)


async def tens(size, **env):
    os.environ.update(env)
    async with desk() as team:
        await research(team, 1)
        yield
        for _ in range(size // 10):
            await research(team, 9)


@case("step", 3000)
def short_tasks(size):
    return tens(size)


@case("step", 3000)
def with_logs(size):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    return tens(size, CATHERD_LOG="json")


@case("step", 3000)
async def with_traces(size):
    from aiohttp import web

    async def receive(request):
        received.append(len(await request.read()))
        return web.Response()

    received, runner = [], web.ServerRunner(web.Server(receive))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async for _ in tens(size, CATHERD_OTLP=f"http://127.0.0.1:{runner.addresses[0][1]}"):
        yield
    assert sum(received) > 200 * size


@case("step", 100, 1000)
async def streamed(size):
    async with desk() as team:
        await research(team, 1)
        yield
        assert [event async for event in team.stream("as_researcher", prompt(size))][-1].result.output.value == size


@case("step", 20, 200)
async def results_of_100_kb(size):
    async def lookup(x: int) -> str:
        return f"{x + 1} " + "word " * 20_000

    async with desk(tools=[tool(lookup, effect="read")]) as team:
        await research(team, 1)
        yield
        for _ in range(size // 10):
            await research(team, 10)


@case("step", 100, 1000)
async def effects(size):
    async def lookup(x: int) -> int:
        return x + 1

    async with desk(tools=[tool(lookup)]) as team:
        await research(team, 1)
        yield
        await research(team, size)


@case("run", 1000, 10_000)
async def runs_in_flight(size):
    async with desk(200) as team:
        await research(team, 1)
        yield
        await asyncio.gather(*(research(team, 1) for _ in range(size)))


async def echo(task):
    return task.input


@case("item", 1000, 10_000)
async def mapped_step(size):
    flow = Workflow("flow", steps={"each": Step("echo", for_each="input.items")})
    async with Team([Agent("a", run=echo, effect="read", handles=["echo"])], [Contract("echo")], [flow]) as team:
        yield
        items = [{"n": n} for n in range(size)]
        assert (await team.run("flow", {"items": items})).output == items


@case("event", 1000, 10_000)
async def events(size):
    async def source(task):
        for n in range(size):
            await task.emit("tick", {"n": n}, key=n % 100)
        return {}

    agents = [Agent("a", run=source, effect="read", handles=["go"], emits=["tick"])]
    agents.append(Agent("b", run=echo, effect="read", handles=["echo"]))
    async with Team(agents, [Contract("go"), Contract("echo", on=["tick"])]) as team:
        yield
        assert (await team.run("go")).usage.tool_calls == size


@case("step", 100, 1000)
async def replay(size):
    async with desk() as team:
        result = await team.run("as_researcher", prompt(size))
        yield
        assert (await team.replay(result.run_id)).divergence is None


def write_team(size):
    model = {"provider": "openai-compatible", "base_url": f"{os.environ['MODELS']}/0/v1", "name": MODEL, "api_key": KEY}
    output = {"type": "object", "properties": {"summary": {}, "tags": {}, "value": {"type": "integer"}}}
    lines = [f"models: {{default: {json.dumps(model)}}}", "agents:"]
    lines += [f"  a{n}: {{instructions: You are number {n}., handles: [c{n}]}}" for n in range(size)]
    lines += ["contracts:"]
    lines += [
        f"  c{n}: {{objective: Check., output: {json.dumps(output)}, checks: [output.value > -{n}]}}"
        for n in range(size)
    ]
    Path("team.yaml").write_text("\n".join(lines))


@case("agent", 50, 500)
async def team_of_agents_by_command(size):
    write_team(size)
    yield
    subprocess.run([*CATHERD, "run", "c0", "--input", '{"value": 2}'], check=True, capture_output=True)


@case("call", 100, 1000)
async def runs_by_mcp(size):
    from mcp import Client, StdioServerParameters

    write_team(1)
    async with Client(StdioServerParameters(command=CATHERD[0], args=[*CATHERD[1:], "mcp"], cwd=".")) as client:
        await client.call_tool("c0", {"value": 1})
        yield
        for n in range(1, size + 1):
            assert (await client.call_tool("c0", {"value": n})).structured_content["value"] == 2 * n


@case("document", 1000, 10_000)
async def first_search(size):
    chance, words = random.Random(1), [f"w{n}" for n in range(20_000)]
    Path("kb").mkdir()
    for n in range(size):
        Path(f"kb/{n}.md").write_text(" ".join(chance.choices(words, k=300)) + f" only{n}")

    async def body(task):
        return (await task.call("search", query="only7 w1"))[0]

    yield
    team = Agent("a", run=body, effect="read", tools=["search"], sources=["kb"]).team(
        Contract("job"), sources={"kb": "kb"}
    )
    assert (await team.run("job")).output["path"] == "kb/7.md"


def sandboxed(backend):
    async def work(size):
        async def body(task):
            for n in range(task.input["times"]):
                assert (await task.call("run_python", code=f"print({n} + 1)"))["stdout"] == f"{n + 1}\n"
            return {}

        agent = Agent("a", run=body, effect="read", tools=[built_in("run_python", sandbox={"backend": backend})])
        async with agent.team(Contract("job")) as team:
            await team.run("job", {"times": 1})
            yield
            assert (await team.run("job", {"times": size})).basis == "verified"

    CASES[f"sandbox_{backend}"] = work, "call", (50,)


sandboxed("bubblewrap")
sandboxed("monty")


@case("start", 10)
async def help_text(size):
    yield
    for _ in range(size):
        subprocess.run([*CATHERD, "--help"], check=True, capture_output=True)


@case("step", 100_000, 1_000_000)
def soak(size):
    return tens(size)


async def measure(name, size):
    steps = CASES[name][0](size)
    await anext(steps)
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    await anext(steps, None)
    wall, cpu, memory = time.perf_counter() - wall, sum(os.times()[:4]) - cpu, resource.getrusage(0).ru_maxrss / 1024
    print(f"| {name.replace('_', ' ')} | {size:,} {CASES[name][1]}s | {wall / size * 1000:.2f} | {cpu / size * 1000:.2f} | {memory:.0f} |")  # fmt: skip


def main(names):
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    print("| Case | Size | ms each | CPU ms each | Peak MB |\n|---|---|---|---|---|", flush=True)
    with serving() as url:
        for name in names or [name for name in CASES if name != "soak"]:
            for size in CASES[name][2]:
                with tempfile.TemporaryDirectory() as folder:
                    command = [sys.executable, Path(__file__).resolve(), name, str(size)]
                    subprocess.run(command, cwd=folder, env=os.environ | {"MODELS": url}, check=True)


if __name__ == "__main__":
    asyncio.run(measure(sys.argv[1], int(sys.argv[2]))) if "MODELS" in os.environ else main(sys.argv[1:])
