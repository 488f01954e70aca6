"""One model call: reserved, journaled and settled."""

import time
from collections.abc import Callable
from itertools import count

from catherd.harness import prompt
from catherd.harness.attachments import attachments
from catherd.harness.budget import unanswered
from catherd.harness.evidence import load_tables
from catherd.harness.gate import Gate
from catherd.harness.listening import Listener
from catherd.harness.messages import Asked, Replied, Usage
from catherd.models.base import Conversation, Model, ModelError, Prompt, Reply, Request
from catherd.models.managed import counted
from catherd.models.prices import cost_of
from catherd.spec.errors import Failure, describe
from catherd.spec.schema import Json

Moves = Callable[[], dict[str, Json]]


class Asker:
    def __init__(self, gate: Gate, model: Model) -> None:
        self.gate, self.task, self.model = gate, gate.task, model
        self.ids: set[str] = set()

    async def ask(self, key: str, talk: Conversation, moves: Moves) -> Reply:
        """One model call. A recorded reply is never paid for again."""
        task, budget = self.task, self.gate.budget
        for number in count():
            ask_key, reply_key = f"{key}.ask{number or ''}", f"{key}.reply{number or ''}"
            if replied := task.mailbox.get(reply_key, Replied):
                task.catch_up(replied.clock)
                budget.count(Usage.of(replied.reply))
                if not replied.lost:
                    self.ids.update(call.id for call in replied.reply.calls)
                    return replied.reply
            elif asked := task.mailbox.get(ask_key, Asked):
                self._settle(reply_key, asked, unanswered(asked), 0.0, lost=True)
            else:
                return await self._call_model(ask_key, reply_key, talk, moves)
        raise AssertionError("unreachable")

    async def _call_model(self, ask_key: str, reply_key: str, talk: Conversation, moves: Moves) -> Reply:
        task, model = self.task, self.model
        task.step = f"model call {task.usage.model_calls + 1}"
        if task.run.stand_in:
            await task.run.stand_in.ask(task, ask_key)
        if hasattr(model, "prepare"):
            await load_tables(task, [rule.source for rule in self.gate.grounding("output").rules])
            with task.paused():
                await task.attend(model.prepare())
        if self.gate.contract.attach and isinstance(first := talk.turns[0], Prompt) and not first.files:
            talk.turns[0] = Prompt(first.text, await attachments(self.gate, f"{ask_key.partition('.')[0]}.attached"))
        asked = await self.gate.budget.reserve(ask_key, talk, model)
        request = Request(talk, asked.cap, moves, eager=bool(task.message.lists))
        is_heard = await task.run.models.shared.live.is_heard(task.run.id)
        if (is_heard or request.eager) and not self.gate.contract.guards:  # a guard can judge only a whole answer
            request.listen = Listener(self.gate, ask_key, is_heard)
        began = time.monotonic()
        try:
            reply = await task.attend(model.complete(request))
        except Exception as error:
            # A refusal used nothing. A call that was given up may have used all that it was allowed.
            spent = Reply(cost=0.0) if isinstance(error, ModelError) else unanswered(asked)
            self._settle(reply_key, asked, spent, time.monotonic() - began, lost=True)
            raise error if isinstance(error, Failure) else ModelError(describe(error)) from None
        if counted(reply, request, model.name).cost is None:  # a model given as an object has only its `price`
            reply.cost = cost_of(reply, getattr(model, "price", None))
        self._settle(reply_key, asked, prompt.tidied(reply, self.ids, reply_key[:-6]), time.monotonic() - began)
        return reply

    def _settle(self, key: str, asked: Asked, reply: Reply, took: float, lost: bool = False) -> None:
        budget, usage = self.gate.budget, Usage.of(reply)
        replied = Replied(reply=reply, took=round(took, 4), clock=round(self.task.clock, 4), lost=lost)
        self.task.mailbox.write(
            key, "reply", replied, (lambda post: budget.settle(post, asked, usage)) if asked.held else None
        )
        budget.count(usage)
