"""Workers on private PostgreSQL and RabbitMQ servers: scaling, the database's work for a step, and a long backlog."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

import click
from model_server import serving

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE / "contestants"), str(HERE.parent / "tests")]

import servers  # noqa: E402
import with_catherd  # noqa: E402

TEAM = "import os, with_catherd\nteam = with_catherd.team(os.environ['MODEL_URL'], None)\n"
WORK = "SELECT xact_commit, pg_current_wal_lsn() - '0/0', pg_database_size(datid) FROM pg_stat_database WHERE datname = current_database()"


def submit(count, calls):
    async def some(numbers):
        for _ in numbers:
            await team.submit("as_researcher", {"prompt": f"Start at 0 and stop at {calls}."})

    async def everything():
        async with team:
            await asyncio.gather(*(some(range(at, count, 8)) for at in range(8)))

    team = with_catherd.team(os.environ["MODEL_URL"], None)
    asyncio.run(everything())


@contextmanager
def workers(count, slots):
    command = [sys.executable, "-m", "catherd", "worker", "--team", "desk:team", "--slots", str(slots)]
    with ExitStack() as stack:
        started = [stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE)) for _ in range(count)]
        for each in started:
            stack.callback(each.kill)
            each.stderr.readline()
        yield started


def ask(statement):
    return servers.sql(os.environ["CATHERD_STORE"], statement)[0]


def finished():
    good, bad = ask("SELECT count(*) FILTER (WHERE status = 'succeeded'), count(*) FILTER (WHERE status = 'failed') FROM runs")  # fmt: skip
    assert not bad
    return good


def stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cpu(pid):
    """Of a process and of its children, living or ended."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return sum(map(int, stat(pid)[11:15])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu, children))


def scaling(fresh):
    rates = []
    for count in (1, 4):
        fresh(200)
        submit(300 * count, calls=1)
        with workers(count, slots=8):
            time.sleep(2)
            before, began = finished(), time.monotonic()
            time.sleep(10)
            rates.append((finished() - before) / (time.monotonic() - began))
    print(
        f"200 ms, 8 slots each: one worker {rates[0]:.1f} runs a second, four {rates[1]:.1f} ({rates[1] / rates[0]:.2f}×)"
    )


def work(fresh, postgres):
    for calls, runs in ((0, 1500), (20, 300)):
        fresh(0)
        before = (*ask(WORK), cpu(postgres.process.pid))
        submit(runs, calls)
        with workers(1, slots=32) as [worker]:
            started = cpu(worker.pid)
            while finished() < runs:
                time.sleep(0.5)
            own = cpu(worker.pid) - started
        time.sleep(1)
        commits, log, size, used = (float(now - was) / runs for now, was in zip((*ask(WORK), cpu(postgres.process.pid)), before, strict=True))  # fmt: skip
        print(
            f"a run of {calls + 1} steps: {commits:.1f} transactions, {log / 1000:.1f} KB of log, {size / 1000:.1f} KB stored,"
            f" {used * 1000:.1f} ms of the database's CPU, {own / runs * 1000:.1f} ms of the worker's"
        )


def backlog(fresh, size):
    fresh(0)
    submit(size, calls=0)
    with workers(2, slots=32) as started:
        done, then = 0, time.monotonic()
        while done < size:
            time.sleep(3)
            if (now := finished()) - done >= size / 10 or now == size:
                memory = max(int(stat(each.pid)[21]) * os.sysconf("SC_PAGE_SIZE") for each in started)
                print(
                    f"{now:>8,} done, {(now - done) / (time.monotonic() - then):.0f} a second, {memory / 1e6:.0f} MB",
                    flush=True,
                )
                done, then = now, time.monotonic()


@click.command(help=__doc__)
@click.option("--backlog", "size", default=100_000, show_default=True, help="0 leaves it out.")
def main(size):
    with tempfile.TemporaryDirectory() as folder, chdir(folder), serving() as model, servers.Postgres() as postgres, servers.Rabbit(ack_timeout=1800) as rabbit:  # fmt: skip
        Path("desk.py").write_text(TEAM)
        os.environ.update(PYTHONPATH=str(HERE / "contestants"), CATHERD_BROKER=rabbit.url())

        def fresh(latency):
            os.environ.update(CATHERD_STORE=postgres.database(), MODEL_URL=f"{model}/{latency}/v1")

        scaling(fresh)
        work(fresh, postgres)
        if size:
            backlog(fresh, size)


if __name__ == "__main__":
    main()
