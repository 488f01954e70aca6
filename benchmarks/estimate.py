"""The error of the estimate of a prompt, against the embedded model's own count, for several kinds of tool result."""

import asyncio
import random
import tempfile
from pathlib import Path

from catherd import Request, ToolCall
from catherd.models.base import Conversation, Offer, Prompt, ToolResult
from catherd.models.local import Local
from catherd.spec.models import ModelSettings

chance = random.Random(1)
TEXTS = {
    "English": (Path(__file__).parent.parent / "LICENSE").read_text(),
    "Python": Path(__file__).read_text()[:1000],
    "JSON": str([{"order": f"A{chance.randrange(9999)}", "status": "open", "total": chance.randrange(900)} for _ in range(16)]),
    "Numbers": "\n".join(",".join(f"{chance.uniform(0, 999):.2f}" for _ in range(6)) for _ in range(10)),
    "Chinese": "顾客说包裹还没有送到，希望我们尽快查询物流信息，并且退还多收的运费。" * 6,
}  # fmt: skip


async def main(folder):
    model = Local(ModelSettings(provider="local"), Path(folder))
    talk = Conversation("You read files.", (Offer("read", "Read the file.", {"type": "object", "properties": {}}),))
    talk.turns.append(Prompt("Read the file, and say what it holds."))

    async def row(name, talk):
        guess, reply = talk.estimate(), await model.complete(Request(talk, max_tokens=16))
        print(f"| {name} | {guess} | {reply.input_tokens} | {guess / reply.input_tokens - 1:+.0%} |", flush=True)
        return reply

    print("| What is new | Estimate | Count | Error |\n|---|---|---|---|")
    reply = await row("The first turn", talk)
    reply.text, reply.calls = "", [ToolCall("read", {})]
    for name, text in TEXTS.items():
        later = Conversation(talk.system, talk.tools)
        later.turns += [*talk.turns, reply, ToolResult(reply.calls[0].id, "read", text, ok=True)]
        await row(name, later)
    await model.close()


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(scratch))
