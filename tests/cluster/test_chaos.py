"""Every fault at once, under load. CHAOS_RUNS sets the number of workflows."""

import asyncio
import os
import signal
import time
from collections import defaultdict
from urllib.parse import urlsplit

import servers
from support import Witness

from catherd import StoreError, Team

RUNS = int(os.environ.get("CHAOS_RUNS", "150"))
KEYS = max(10, RUNS // 20)
AWAY = 15 if RUNS > 500 else 2  # the long run outlasts a lease


async def test_no_run_is_lost_no_effect_is_doubled_and_each_key_keeps_its_order(fleet, postgres, rabbit, redis):
    store = os.environ["CATHERD_STORE"]
    to_store, to_broker = (fleet.enter_context(servers.Proxy(each)) for each in (postgres, rabbit))
    workers = fleet.start("--slots", 16, count=2)
    fleet.start("--slots", 16, CATHERD_STORE=to_store.to(store), CATHERD_BROKER=to_broker.to(rabbit.url()))

    def kill():
        workers.pop(0).kill()
        workers.extend(fleet.start("--slots", 16))

    def freeze():
        workers[0].send_signal(signal.SIGSTOP)
        time.sleep(AWAY)
        workers[0].send_signal(signal.SIGCONT)

    def cut_off():
        to_store.cut(), to_broker.cut()
        time.sleep(AWAY)
        to_store.mend(), to_broker.mend()

    def restart(server):
        return lambda: (server.stop(), server.start())

    def purge():
        rabbit.purge(f"catherd.{urlsplit(store).path[1:]}")

    faults = [kill, redis.stop, freeze, purge, restart(postgres), cut_off, restart(rabbit), kill, redis.start]
    run_ids = []

    async def publish(n):
        """As a caller would, send it again under its id until it is acknowledged."""
        while True:
            try:
                event = {"key": f"k{n % KEYS}", "n": n}
                return (await team.publish("order.placed", event, id=str(n), key=event["key"], wait=False)).run_id
            except StoreError:
                await asyncio.sleep(0.1)

    async def strike(fault):
        await asyncio.sleep(0.15)
        await asyncio.to_thread(fault)

    async with Team.load() as team:
        for at, fault in enumerate(faults):
            striking = asyncio.ensure_future(strike(fault))
            for n in range(at * RUNS // len(faults), (at + 1) * RUNS // len(faults)):
                run_ids.append(await publish(n))
                await asyncio.sleep(0.01)
            await striking
        doubts = 0
        while await team.runs(status="running", limit=1) or await team.runs(status="waiting", limit=1):
            for review in await team.reviews():  # a person looks in the books
                doubts += 1
                await team.settle(
                    review.id, happened="paid {key} {n}".format(**review.args) in Witness().lines, wait=False
                )
            await asyncio.sleep(0.3)
        statuses = [(await team.result(run_id)).status for run_id in run_ids]
    print(f"{RUNS} runs, of which {doubts} asked a person")
    paid = defaultdict(list)
    for _, key, n in map(str.split, Witness().lines):
        paid[key].append(int(n))
    assert statuses == ["succeeded"] * RUNS
    assert paid == {f"k{key}": list(range(key, RUNS, KEYS)) for key in range(KEYS)}
