"""catherd against its peers, side by side. Each figure is the median over fresh processes, taken in turns."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import click
from model_server import serving

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = HERE.parent / ".bench"
# Each has an environment of its own, with these packages. Then whether it is tried without a store, and with one.
CONTESTANTS = {
    "catherd": (f"--reinstall-package catherd --constraint {HERE.parent}/constraints.txt {HERE.parent}", [True]),
    "agno": ("agno sqlalchemy aiosqlite greenlet", [False, True]),
    "agent_framework": ("agent-framework-core agent-framework-openai", [False]),
    "openai_agents": ("openai-agents", [False]),
    "langgraph": ("langgraph langchain langchain-openai langgraph-checkpoint-sqlite", [False, True]),
    "pydantic_ai": ("pydantic-ai-slim[openai,dbos]", [False, True]),
}
NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
    "ENABLE_INSTRUMENTATION": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}
FIGURES = {
    "loop_10": "CPU ms a step, 10 steps",
    "loop_100": "CPU ms a step, 100 steps",
    "three": "CPU ms a run, three agents, 200 at once",
    "thousand": "1,000 at once, s",
    "memory": "1,000 at once, MB",
    "start": "Start to first result, s",
    "stored": "KB stored, 100 steps",
}
NOISE = 0.15


def install(name):
    uv, python = [sys.executable, "-m", "uv", "--quiet"], ENVIRONMENTS / name / "bin" / "python"
    packages = CONTESTANTS[name][0].split()
    packages += [] if name == "catherd" else ["openai[aiohttp]", "--constraint", HERE / "contestants" / "versions.txt"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, ENVIRONMENTS / name], check=True)
    subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", python, *packages], check=True)


def measure(name, is_durable, transport, url, workloads):
    with tempfile.TemporaryDirectory(dir=ENVIRONMENTS) as home:
        store = f"{home}/store.db" if is_durable else ""
        command = [ENVIRONMENTS / name / "bin" / "python", HERE / "contestants" / "measure.py", name, transport, url]
        done = subprocess.run(
            [*command, store, str(time.time()), *workloads],
            cwd=home,
            env=NO_TELEMETRY | {"HOME": home, "PATH": os.defpath},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
    if done.returncode:
        raise click.ClickException(f"{name} did not do the work:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def race(names, rounds):
    """Each contestant's samples of each figure. The slower peers meet 1,000 runs at once only without a store."""
    samples = defaultdict(lambda: defaultdict(list))
    entries = [
        (name, is_durable, transport)
        for name in names
        for is_durable in CONTESTANTS[name][1]
        for transport in (["aiohttp"] if name == "catherd" else ["httpx", "aiohttp"])
    ]
    with serving() as url:
        for name, is_durable, transport in entries * rounds:
            label = name if name == "catherd" else f"{name}{', durable' * is_durable} ({transport})"
            click.echo(label, err=True)
            found = measure(name, is_durable, transport, f"{url}/0/v1", ["loop_10", "loop_100", "three"])
            if name in ("catherd", "agno", "agent_framework") and (name == "catherd" or not is_durable):
                found |= measure(name, is_durable, transport, f"{url}/200/v1", ["thousand"])
            for figure, value in found.items():
                samples[label][figure].append(value)
    return samples


def table(medians):
    rows = {
        label: [
            f"{found[f]:,.{2 if found[f] < 10 else 1 if found[f] < 50 else 0}f}" if f in found else "" for f in FIGURES
        ]
        for label, found in medians.items()
    }
    for title, word in (("The best peer ÷ catherd", "("), ("The best durable peer ÷ catherd", "durable")):
        best = [
            min((found[f] for label, found in medians.items() if word in label and f in found), default=0)
            for f in FIGURES
        ]
        rows[title] = [
            f"{value / medians['catherd'][f]:.1f}×" if value else "" for value, f in zip(best, FIGURES, strict=True)
        ]
    lines = [["", *FIGURES.values()], ["---"] * (len(FIGURES) + 1), *([label, *cells] for label, cells in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def regressions(now, before):
    """A figure has regressed if its median is worse by more than NOISE, and no sample is as good as an earlier one."""
    for figure, values in now.items():
        if median(values) > median(before[figure]) * (1 + NOISE) and min(values) > max(before[figure]):
            yield f"{FIGURES[figure]}: {median(before[figure]):.3g} has become {median(values):.3g}"


@click.command(help=__doc__)
@click.option("--peer", "peers", multiple=True, type=click.Choice([*CONTESTANTS]), help="Only these. [default: all]")
@click.option("--rounds", default=3, show_default=True)
@click.option("--save", type=click.Path(path_type=Path), help="Keep the samples as a baseline.")
@click.option("--against", type=click.File(), help="Fail if catherd has regressed from this baseline.")
def main(peers, rounds, save, against):
    names = list(dict.fromkeys(["catherd", *(peers or CONTESTANTS)]))
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    for name in names:
        install(name)
    samples = race(names, rounds)
    click.echo(table({label: {f: median(values) for f, values in found.items()} for label, found in samples.items()}))
    if save:
        save.write_text(json.dumps(samples))
    if against and (found := list(regressions(samples["catherd"], json.load(against)["catherd"]))):
        raise click.ClickException("\n".join(found))


if __name__ == "__main__":
    main()
