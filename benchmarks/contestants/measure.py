"""Measures one contestant in this process: measure.py NAME TRANSPORT URL STORE BEGAN WORKLOAD..."""

import asyncio
import importlib
import json
import os
import resource
import sqlite3
import sys
import time
import traceback
from contextlib import closing
from itertools import count

import job

# The tool calls in a run, whether all three agents take part, and the runs at once.
SHAPES = {"loop_10": (10, False, 1), "loop_100": (100, False, 1), "three": (2, True, 200), "thousand": (1, False, 1000)}
SECONDS = 1.0
STARTS = count(1000)


async def run_once(ways, calls, is_team):
    start = next(STARTS)
    finding = await ways[is_team](f"Start at {start} and stop at {start + calls}.")
    right = (start + calls) * 2 + 7 if is_team else start + calls
    assert isinstance(finding, job.Finding), finding
    assert finding.value == right, (finding, right)


def size(store):
    if not os.path.exists(store):
        return 0
    with closing(sqlite3.connect(store, timeout=30)) as database:
        sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        return database.execute(sql).fetchone()[0]


async def figures(ways, store, workload):
    calls, is_team, at_once = SHAPES[workload]
    runs, job.looked_up, stored = 0, 0, size(store)
    wall, cpu = time.perf_counter(), time.process_time()
    while not runs or (time.perf_counter() - wall < SECONDS and workload != "thousand"):
        await asyncio.gather(*(run_once(ways, calls, is_team) for _ in range(at_once)))
        runs += at_once
    wall, cpu_ms = time.perf_counter() - wall, (time.process_time() - cpu) * 1000 / runs
    assert job.looked_up == runs * calls, "a tool call was left out or repeated"
    if workload == "thousand":
        return {"thousand": wall, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
    found = {workload: cpu_ms if is_team else cpu_ms / (calls + 1)}
    return found | ({"stored": (size(store) - stored) / runs / 1000} if workload == "loop_100" and store else {})


async def main(name, transport, url, store, began, *workloads):
    ways = await importlib.import_module(f"with_{name}").build(url, store, transport)
    await run_once(ways, 0, False)
    found = {} if "thousand" in workloads else {"start": time.time() - float(began)}
    await run_once(ways, 2, True)
    for workload in workloads:
        found |= await figures(ways, store, workload)
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(main(*sys.argv[1:]))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # some peers leave threads behind, and shutting down is not measured
