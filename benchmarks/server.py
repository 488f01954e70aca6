"""`catherd serve` on its defaults: three-agent runs a second, and each page's time over a large store.

The clients and the zero-latency model are other processes on the same machine. Each client has its own key, sends a
run, waits for its result, checks it, and sends the next. Then those runs are copied until the store is large.
"""

import argparse
import asyncio
import json
import os
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import httptools
from model_server import serving

ADMIN = "the-benchmark's-own-admin-key"
WEEK = 7 * 86400
TEAM = "import os, with_catherd\nteam = with_catherd.team(os.environ['MODEL_URL'], 'store.db')\n"


@contextmanager
def served(folder, model):
    """The port and the process of a server."""
    env = {
        "MODEL_URL": model,
        "CATHERD_ADMIN_KEY": ADMIN,
        "PYTHONPATH": str(Path(__file__).resolve().parent / "contestants"),
    }
    command = [sys.executable, "-m", "catherd", "serve", "--team", "desk:team", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(re.search(r":(\d+)", process.stdout.readline())[1]), process
        finally:
            process.terminate()


def ask(port, path, body=None, **headers):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"authorization": f"Bearer {ADMIN}", "content-type": "application/json"} | headers
        connection.request("POST" if body else "GET", path, body, headers)
        response = connection.getresponse()
        text = response.read().decode()
    assert response.status < 400, (path, response.status, text)
    return response, text


class Client(asyncio.Protocol):
    def __init__(self, key, until, finished):
        self.key, self.until, self.finished, self.number = key, until, finished, 0
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport, self.parser = transport, httptools.HttpResponseParser(self)
        self.send()

    def send(self):
        self.number, self.body, self.sent = self.number + 1, b"", time.monotonic()
        body = json.dumps(
            {"name": "report", "input": {"prompt": f"Start at {self.number} and stop at {self.number + 1}"}}
        )
        head = f"POST /v1/runs?wait=60 HTTP/1.1\r\nHost: b\r\nAuthorization: Bearer {self.key}\r\nContent-Type: application/json"
        self.transport.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, chunk):
        self.body += chunk

    def on_message_complete(self):
        result, now = json.loads(self.body), time.monotonic()
        if result["status"] != "succeeded" or result["output"]["value"] != (self.number + 1) * 2 + 7:
            return self.done.set_exception(AssertionError(result))
        self.finished.append((now, now - self.sent))
        return self.send() if now < self.until else self.done.set_result(None)

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(ConnectionError("the server hung up"))


async def load(port, keys, seconds, warm_up):
    loop, began, finished = asyncio.get_running_loop(), time.monotonic() + warm_up, []
    made = [
        await loop.create_connection(lambda key=key: Client(key, began + seconds, finished), "127.0.0.1", port)
        for key in keys
    ]
    await asyncio.gather(*(client.done for _, client in made))
    counted = [(at - began, took) for at, took in finished if began <= at < began + seconds]
    times = statistics.quantiles([took for _, took in counted], n=100)
    thirds = ", ".join(f"{sum(int(at / seconds * 3) == n for at, _ in counted) / seconds * 3:.0f}" for n in range(3))
    print(f"{len(keys)} clients for {seconds:g} s: {len(counted) / seconds:.0f} runs a second (by thirds: {thirds})")
    print(f"a run, of 4 model calls and 1 tool call: median {times[49] * 1000:.0f} ms, p99 {times[98] * 1000:.0f} ms")
    return len(finished)


def grow(store, size):
    """Copy the real runs, whole journals and all, evenly over the last week. One in 50 is marked failed."""
    with closing(sqlite3.connect(store)) as db, db:
        db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF; PRAGMA cache_size = -1000000")
        real = db.execute("SELECT id, created FROM runs ORDER BY id LIMIT 1000").fetchall()
        for table in ("runs", "journal", "audit"):
            column = "id" if table == "runs" else "run"
            db.execute(f"CREATE TEMP TABLE real_{table} AS SELECT * FROM {table} WHERE {column} <= ?", [real[-1][0]])
            db.execute(f"CREATE INDEX temp.by_run_{table} ON real_{table} ({column})")
            db.execute(f"DELETE FROM {table}")
        db.execute("CREATE TEMP TABLE copies (n INTEGER PRIMARY KEY, new, old, shift)")
        first = time.time() - WEEK
        for number in range(size):
            at, (old, created) = first + (WEEK - 60) * number / size, real[number % len(real)]
            db.execute(
                "INSERT INTO copies VALUES (?, ?, ?, ?)",
                (number, f"{int(at * 1000):011x}{number:09x}", old, at - created),
            )
        db.executescript("""
            INSERT INTO runs SELECT new, name, owner, session, key, request, definition, iif(n % 50, status, 'failed'),
                created + shift, finished + shift, CAST(replace(result, old, new) AS BLOB) FROM copies CROSS JOIN real_runs ON id = old;
            INSERT INTO journal SELECT NULL, new, task, key, kind, at + shift, body FROM copies CROSS JOIN real_journal ON run = old;
            INSERT INTO audit SELECT NULL, at + shift, who, key, action, new, agent, detail FROM copies CROSS JOIN real_audit ON run = old;
        """)
        [(runs, records)] = db.execute("SELECT (SELECT count(*) FROM runs), (SELECT max(id) FROM journal)")
        assert runs == size
        print(f"\n{runs:,} stored runs, {records:,} records, {store.stat().st_size / 1e6:,.0f} MB")
        return db.execute("SELECT new FROM copies WHERE n = ?", [size // 2 + 1]).fetchone()[0]


def time_pages(port, run_id, repeats):
    form = {"content-type": "application/x-www-form-urlencoded"}
    cookie = ask(port, "/sign-in", f"key={ADMIN}", **form)[0].getheader("set-cookie").partition(";")[0]
    filters = ["status=failed", "status=waiting", "status=cancelled", "name=report", "user=client7", "user=nobody"]
    filters += [
        "name=report&user=nobody",
        "name=as_writer&status=succeeded",
        "name=report&status=cancelled",
        f"before={run_id}",
    ]
    paths = [
        "/",
        *(f"/?{each}" for each in filters),
        *(f"/runs/{run_id}{page}" for page in ("", "/dossier", "/correct")),
    ]
    paths += ["/start", "/start/report", "/reviews", "/alerts", "/agents", "/team", "/audit", "/audit?who=nobody"]
    paths += ["/v1/runs", "/v1/runs?session=none", f"/v1/runs/{run_id}", f"/v1/runs/{run_id}/trace", "/v1/registry"]
    # The charts are drawn in the background, so the last two pages are timed while that goes on.
    paths += ["/charts", "/charts?last=day", "/charts?last=week", "/?status=succeeded", f"/runs/{run_id}?page=0"]
    worst = 0.0
    print(f"{'page':<46}{'median':>8}{'slowest':>9}  (ms, of {repeats}, the first included)")
    for path in paths:
        times = []
        for _ in range(repeats):
            began = time.perf_counter()
            assert ask(port, path, cookie=cookie)[0].status == 200, path
            times.append((time.perf_counter() - began) * 1000)
        worst = max(worst, *times)
        print(f"{path.replace(run_id, 'RUN'):<46}{statistics.median(times):8.1f}{max(times):9.1f}")
    print(f"the slowest answer of any page: {worst:.0f} ms")
    began = time.monotonic()
    while "Reading the journal" in ask(port, "/charts?last=week", cookie=cookie)[1]:
        time.sleep(0.5)
    print(f"the week's charts were drawn {time.monotonic() - began:.0f} s after that")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--stored", type=int, default=100_000, help="0 leaves the pages out")
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, serving() as model:
        Path(folder, "desk.py").write_text(TEAM)
        with served(folder, f"{model}/0/v1") as (port, process):
            wanted = (json.dumps({"user": f"client{number}", "role": "user"}) for number in range(options.clients))
            keys = [json.loads(ask(port, "/v1/keys", body)[1])["secret"] for body in wanted]
            before = cpu_time(process)
            runs = asyncio.run(load(port, keys, options.seconds, warm_up=2))
            print(f"the server's CPU for a run: {(cpu_time(process) - before) / runs * 1000:.2f} ms")
        if options.stored:
            run_id = grow(Path(folder, "store.db"), options.stored)
            with served(folder, f"{model}/0/v1") as (port, _):
                time_pages(port, run_id, options.repeats)


def cpu_time(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    main()
