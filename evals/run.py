"""How often a small model is right under catherd and under its peers, on one model server."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

import aiohttp
import click
import xllamacpp
from aiohttp import web
from settings import SETTINGS
from tasks import FAMILIES, TUNING

from catherd.insight.statistics import interval
from catherd.models import local, weights

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "benchmarks"))
from peers import ENVIRONMENTS, NO_TELEMETRY, install  # noqa: E402

CONTESTANTS = {
    "catherd": ("catherd", {}),
    "no-grounding": ("catherd", {"grounding": False}),
    "no-repairs": ("catherd", {"repairs": 0}),
    "pydantic_ai": ("pydantic_ai", {}),
    "langgraph": ("langgraph", {}),
}
PARTS = {"tuning": range(TUNING), "aside": range(TUNING, len(SETTINGS))}
KEY = os.urandom(16).hex()


class Meter:
    """Stands before the model server, and counts every contestant's tokens in the same way."""

    def __init__(self, session, log):
        params = xllamacpp.CommonParams()
        params.model.path, params.n_ctx, params.n_parallel = str(weights.fetch(local.DEFAULT)), local.WINDOW, 1
        params.chat_template, params.api_keys = (HERE / "template.jinja").read_text(), [KEY]
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = os.cpu_count()
        params.verbosity, params.cache_ram_mib = -1, 2048
        self.server, self.session, self.log, self.tokens = xllamacpp.Server(params), session, log, 0

    async def relay(self, request):
        url, asked = f"{self.server.listening_address}/v1/chat/completions", await request.json()
        async with self.session.post(url, json=asked, headers={"authorization": f"Bearer {KEY}"}) as response:
            reply = await response.json()
        self.tokens += reply.get("usage", {}).get("total_tokens", 0)
        if self.log:
            print(json.dumps({"request": asked, "reply": reply}), file=self.log, flush=True)
        return web.json_response(reply, status=response.status)


async def attempt(name, url, meter, trials):
    framework, options = CONTESTANTS[name]
    python = sys.executable if framework == "catherd" else ENVIRONMENTS / framework / "bin" / "python"
    command = [python, HERE / "attempt.py", f"with_{framework}", url, json.dumps(options), json.dumps(trials)]
    with tempfile.TemporaryDirectory() as home:
        env = NO_TELEMETRY | {"HOME": home, "PATH": os.defpath}
        process = await asyncio.create_subprocess_exec(*command, cwd=home, env=env, stdout=asyncio.subprocess.PIPE)
        async for line in process.stdout:
            trial, meter.tokens = {"contestant": name, **json.loads(line), "tokens": meter.tokens}, 0
            click.echo(json.dumps(trial), err=True)
            yield trial
        if await process.wait():
            raise click.ClickException(f"{name} broke off")


def share(trials, grade):
    """Runs of one task are not independent, and the interval allows for that."""
    by_task = {}
    for trial in trials:
        by_task.setdefault((trial["family"], trial["setting"]), []).append(trial["grade"] == grade)
    hits = [(sum(each), len(each)) for each in by_task.values()]
    return "{:.0%} ({:.0%} to {:.0%})".format(sum(count for count, _ in hits) / len(trials), *interval(hits))


def row(name, trials):
    right = sum(trial["grade"] == "right" for trial in trials)
    each = [f"{sum(trial[what] for trial in trials) / right:,.0f}" if right else "-" for what in ("tokens", "seconds")]
    code = (HERE / f"with_{CONTESTANTS[name][0]}.py").read_text().splitlines()
    lines = sum(bool(line.strip()) and not line.startswith(("import", "from", '"""')) for line in code)
    return f"| {name} | {len(trials)} | {share(trials, 'right')} | {share(trials, 'wrong')} | {' | '.join(each)} | {lines} |"


async def race(names, parts, families, seeds, log):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(900)) as session:
        app, meter = web.Application(), Meter(session, log)
        app.router.add_post("/v1/chat/completions", meter.relay)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        for part in parts:
            trials = [
                (family, setting, seed) for family in families for setting in PARTS[part] for seed in range(seeds)
            ]
            click.echo(f"\n| {part} | Runs | Right | Wrong, as a success | Tokens a right result | Seconds | Lines |")
            click.echo("|---" * 7 + "|")
            for name in names:
                click.echo(row(name, [trial async for trial in attempt(name, url, meter, trials)]))
        await runner.cleanup()


@click.command(help=__doc__)
@click.option("--contestant", "names", multiple=True, type=click.Choice([*CONTESTANTS]), default=[*CONTESTANTS])
@click.option("--part", "parts", multiple=True, type=click.Choice([*PARTS]), default=[*PARTS])
@click.option("--family", "families", multiple=True, type=click.Choice([*FAMILIES]), default=[*FAMILIES])
@click.option("--seeds", default=1, show_default=True, help="Runs of each task, each on other data.")
@click.option("--log", type=click.File("w"), help="Keep every request and reply.")
def main(names, parts, families, seeds, log):
    for peer in {CONTESTANTS[name][0] for name in names} - {"catherd"}:
        install(peer)
    asyncio.run(race(names, parts, families, seeds, log))


if __name__ == "__main__":
    main()
