"""What a cascade and the exact cache save, on the embedded 360M and 1.7B models.

Each task takes the order number and the amount out of a generated sentence. Every input comes three times.
"""

import asyncio
import random
import tempfile
import time
from collections import Counter

from pydantic import BaseModel

from catherd import Agent, Contract

MODELS = {size: f"local:HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")}
SENTENCES = [
    "Please refund {amount} euros for order {order}.",
    "Order {order} came broken, so I want my {amount} euros back.",
    "I paid {amount} euros twice. The order is {order}, from the {day}th of May.",
    "It is {day} days since I sent back {order}, and the {amount} euros have not come.",
]
SETUPS = {
    "360M alone": ({"use": "360M"}, False),
    "1.7B alone": ({"use": "1.7B"}, False),
    "Cascade": ({"cascade": ["360M", "1.7B"]}, False),
    "1.7B with the cache": ({"use": "1.7B"}, True),
    "Cascade with the cache": ({"cascade": ["360M", "1.7B"]}, True),
}


class Claim(BaseModel):
    order: str
    amount: int


def cases():
    chance = random.Random(1)
    claims = [Claim(order=f"{chance.choice('ABKT')}{chance.randrange(1000, 9999)}", amount=chance.randrange(20, 400)) for _ in range(12)]  # fmt: skip
    found = [(SENTENCES[n % 4].format(day=chance.randrange(4, 20), **vars(claim)), claim) for n, claim in enumerate(claims)]  # fmt: skip
    return chance.sample(found * 3, len(found) * 3)


async def measure(model, cache, folder):
    checks = ['output.order.matches("^[A-Z][0-9]{4}$") && input.text.contains(output.order)']
    checks.append('input.text.contains(" " + string(output.amount) + " euros")')
    contract = Contract("claim", objective="Give the order number and the amount.", output=Claim, checks=checks, cache=cache)  # fmt: skip
    right, calls = 0, Counter()
    async with Agent("clerk").team(contract, models={"default": model, **MODELS}, folder=folder) as team:
        for size in model.get("cascade") or [model["use"]]:  # loading the weights is not timed
            await team.run("claim", {"text": "Refund 1 euros for A1000."}, model=size)
        began = time.monotonic()
        for text, claim in cases():
            result = await team.run("claim", {"text": text})
            right += result.output == claim
            replies = [each.value["reply"] for each in await team.records(result.run_id) if each.kind == "reply"]
            calls.update(reply["model"].split("-")[1] for reply in replies)
        return right, calls["360M"], calls["1.7B"], round(time.monotonic() - began)


print(f"| | Right, of {len(cases())} | Calls of 360M | Calls of 1.7B | Seconds |\n|---|---|---|---|---|")
for name, setup in SETUPS.items():
    with tempfile.TemporaryDirectory() as folder:
        print(f"| {name} | {' | '.join(map(str, asyncio.run(measure(*setup, folder))))} |", flush=True)
