"""A model that says what it is told to."""

import copy
import inspect
from typing import Any

from catherd.models.base import Conversation, Reply, Request, ToolCall
from catherd.spec.models import Price


def call(tool: str, /, **args: Any) -> ToolCall:
    return ToolCall(tool, args)


def answer(output: Any = None, /, **fields: Any) -> ToolCall:
    """The final answer, as a value or as the fields of an object."""
    return ToolCall(
        "final_answer", fields if output is None else output if isinstance(output, dict) else {"output": output}
    )


class ScriptedModel:
    """Gives the nth line of its script at the nth turn of each task, and repeats the last line after that.

    A line is text, a call, a list of calls, a Reply, an exception to raise, or a function (sync or async) that makes
    one of these from the conversation. Going by the turn keeps a script right across tasks, retries and restarts.
    """

    name = "scripted"

    def __init__(self, *script: Any, price: Price | None = None) -> None:
        self.script, self.price = script, price
        self.requests: list[Conversation] = []

    async def complete(self, request: Request) -> Reply:
        talk = request.conversation
        self.requests.append(Conversation(talk.system, talk.tools, list(talk.turns)))
        line = self.script[min(sum(isinstance(turn, Reply) for turn in talk.turns), len(self.script) - 1)]
        line = line(talk) if callable(line) else line
        line = await line if inspect.isawaitable(line) else line
        if isinstance(line, Exception):
            raise line
        if isinstance(line, str):
            return Reply(text=line)
        return copy.deepcopy(
            line if isinstance(line, Reply) else Reply(calls=line if isinstance(line, list) else [line])
        )
