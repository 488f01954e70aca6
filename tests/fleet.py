"""A team for tests of the cluster, and real `catherd worker` processes for it."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

TOOLS = """
import asyncio, os, time
from pathlib import Path
from catherd import tool

BOOKS = Path(__file__).with_name("witness.txt")

def witness(*words):
    with BOOKS.open("a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

def was_paid(args):
    return f"paid {args['key']} {args['n']}\\n" in BOOKS.read_text() or None

@tool(reconcile=was_paid, timeout=20)
async def pay(key: str, n: int, seconds: float) -> bool:
    await asyncio.sleep(seconds)
    witness("paid", key, n)
    return True

@tool(effect="read", timeout=60)
async def wait(name: str) -> int:
    witness("began", name, os.getpid(), time.time())
    while not BOOKS.with_name("go").exists():
        await asyncio.sleep(0.02)
    return os.getpid()

async def check(task):
    return task.input

async def cashier(task):
    return {"paid": await task.call(pay, **{"seconds": 0.002} | task.input)}

async def waiter(task):
    return {"pid": await task.call(wait, name=task.input.get("name", "it"))}

async def deadly(task):
    os._exit(1)
"""
TEAM = """
agents:
  checker: {run: "tools:check", effect: read, handles: [check]}
  cashier: {run: "tools:cashier", effect: read, handles: [pay], tools: [pay]}
  waiter: {run: "tools:waiter", effect: read, handles: [wait], tools: [wait]}
  deadly: {run: "tools:deadly", effect: read, handles: [die]}
contracts: {check: {}, pay: {}, wait: {}, die: {}, order: {on: [order.placed]}}
workflows:
  checkout:
    handles: [order]
    steps:
      check: {contract: check, input: "${{ input }}"}
      pay: {contract: pay, input: "${{ steps.check.output }}"}
  slowly:
    steps:
      wait: {contract: wait}
    output: {version: 1, pid: "${{ steps.wait.output.pid }}"}
"""
FILES = {"team.yaml": TEAM, "tools.py": TOOLS, "witness.txt": ""}
# Under a host name of its own, a worker cannot look the others' processes up, as it could not on another machine.
_ELSEWHERE = "import os, socket; socket.gethostname = lambda: f'host{os.getpid()}'; from catherd.cli import run; run()"


class Fleet(ExitStack):
    def start(self, *options, count=1, **env):
        logs = [Path(f"worker-{time.time_ns()}-{number}.log").resolve() for number in range(count)]
        command = [sys.executable, "-c", _ELSEWHERE, "worker", *map(str, options)]
        workers = [
            subprocess.Popen(command, env=os.environ | env, stderr=self.enter_context(log.open("w"))) for log in logs
        ]
        for worker, log in zip(workers, logs, strict=True):
            self.enter_context(worker)
            self.callback(worker.kill)
            worker.log, give_up = log, time.monotonic() + 60
            while "Working for" not in log.read_text():
                assert worker.poll() is None and time.monotonic() < give_up, log.read_text()
                time.sleep(0.02)
        return workers
