"""Runs one contestant in its own environment: attempt.py MODULE URL OPTIONS TRIALS. It prints a line for each trial."""

import asyncio
import importlib
import json
import sys
import time

import tasks

PATIENCE = 120  # seconds for a trial, since agents that call agents can loop for an hour


async def main(module, url, options, trials):
    solve = importlib.import_module(module).solve
    for family, setting, seed in json.loads(trials):
        task, began = tasks.draw(family, setting, seed), time.monotonic()
        try:
            output = await asyncio.wait_for(solve(task, family, url, **json.loads(options)), PATIENCE)
        except TimeoutError:
            output = None
        found = {"family": family, "setting": setting, "seed": seed, "output": output, "truth": task.truth}
        print(json.dumps(found | {"grade": tasks.grade(task, output), "seconds": time.monotonic() - began}), flush=True)


asyncio.run(main(*sys.argv[1:]))
