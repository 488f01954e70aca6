"""Runs one contestant in its own environment: attempt.py MODULE URL OPTIONS TRIALS. It prints a line for each trial."""

import asyncio
import importlib
import json
import sys
import time

import tasks


async def main(module, url, options, trials):
    solve = importlib.import_module(module).solve
    for family, setting, seed in json.loads(trials):
        task, began = tasks.draw(family, setting, seed), time.monotonic()
        output = await solve(task, family, url, **json.loads(options))
        found = {"family": family, "setting": setting, "seed": seed, "output": output, "truth": task.truth}
        print(json.dumps(found | {"grade": tasks.grade(task, output), "seconds": time.monotonic() - began}), flush=True)


asyncio.run(main(*sys.argv[1:]))
