"""The loop: ask the model, pass its calls through the gate, and verify its answer.

Each step first looks for its own record, so running the loop again replays the journal and then goes on.
"""

from itertools import count

from catherd.harness import prompt
from catherd.harness.asking import Asker
from catherd.harness.compaction import WINDOW, compacted
from catherd.harness.gate import Gate
from catherd.harness.messages import Verdict
from catherd.harness.moves import moves
from catherd.harness.prompt import ANSWER, DECLINE, READ_ON
from catherd.harness.verify import complaint, rejection, verify
from catherd.models.base import Model, Prompt, Reply, ToolCall, ToolResult
from catherd.spec.errors import Failure
from catherd.spec.limits import REPAIRS
from catherd.spec.schema import Json
from catherd.spec.values import brief, digest

PATIENCE = 3  # turns in a row that may bring nothing new


def declined(reason: object, missing: object) -> Failure:
    if missing:
        return Failure("missing_information", f"{brief(reason, 1000)} (missing: {brief(missing, 500)})")
    return Failure("declined", brief(reason or "no reason was given", 1000))


class Loop:
    def __init__(self, gate: Gate, model: Model, attempt: str) -> None:
        self.gate, self.task, self.asker, self.attempt = gate, gate.task, Asker(gate, model), attempt
        repairs = gate.contract.limits.repairs
        self.repairs = REPAIRS if repairs is None else repairs
        self.window = getattr(model, "window", None) or WINDOW
        self.width = min(prompt.EXCERPT, self.window // 2)
        self.rejected: Verdict | None = None
        self.idle, self.was_cut = 0, False
        self.seen: set[str] = set()

    async def run(self) -> Verdict:
        gate, task, output = self.gate, self.task, self.gate.contract.output
        self.talk = await prompt.opening(gate, self.attempt)
        opening = self.talk.turns[-1]
        for turn in count(1):
            key = f"{self.attempt}.{turn}"
            self.talk = await compacted(task, self.asker, key, self.talk, opening, self.window)
            self.talk.turns.append(reply := await self.asker.ask(key, self.talk, self._moves))
            ending = reply.calls[0] if len(reply.calls) == 1 and reply.calls[0].name in (ANSWER, DECLINE) else None
            if reply.cut:
                self._correct(
                    reply, Failure("cut_off", "the reply was cut off by the token limit, and nothing in it was run")
                )
            elif reply.calls and not ending:
                await self._call_tools(key, reply.calls)
            elif ending and ending.name == DECLINE:
                said = ending.arguments if isinstance(ending.arguments, dict) else {"reason": ending.arguments}
                raise declined(said.get("reason"), said.get("missing"))
            elif (
                answer := prompt.answer_in_call(ending, output) if ending else prompt.answer_in_text(reply.text, output)
            ):
                verdict = await verify(task, gate.contract, f"{key}.verdict", answer)
                if not verdict.failed:
                    return verdict
                self.rejected = verdict
                self._correct(reply, rejection(verdict), f"The answer was not accepted: {complaint(verdict)}")
            else:
                self._correct(
                    reply,
                    Failure("no_answer", f"the model did not answer; it said: {brief(reply.text)}"),
                    "That is not an answer",
                )
        raise AssertionError("unreachable")

    def _moves(self) -> dict[str, Json]:
        return moves(self.gate, self.talk, self.rejected, self.idle > 0, self.was_cut)

    def _correct(self, reply: Reply, failure: Failure, text: str | None = None) -> None:
        """Tell the model what was wrong, while it has repairs left."""
        if not self.repairs:
            raise failure
        self.repairs -= 1
        text = f"{text or failure.message.capitalize()}. Put it right, then call {ANSWER}."
        self.talk.turns += [ToolResult(call.id, call.name, text, ok=False) for call in reply.calls] or [Prompt(text)]

    async def _call_tools(self, key: str, calls: list[ToolCall]) -> None:
        keyed = {f"{key}.{at}": call for at, call in enumerate(calls, 1)}
        requests = [(k, c.name, c.arguments) for k, c in keyed.items() if c.name not in (ANSWER, DECLINE, READ_ON)]
        await self.gate.call(requests)
        is_new = False
        for call_key, call in keyed.items():
            if made := self.task.calls.get(call_key):
                text, ok = prompt.result_text(call_key, made, self.width), made.ok
                self.was_cut |= ok and len(text) > self.width
            else:
                text, ok = self._read_on(call)
            self.talk.turns.append(ToolResult(call.id, call.name, text, ok))
            mark = digest(call.name, made.args, made.result, made.error) if made else digest(call.name, call.arguments)
            is_new |= mark not in self.seen or (ok and made is not None and self.gate.tools[call.name].repeat)
            self.seen.add(mark)
        self.idle = 0 if is_new else self.idle + 1
        if self.idle >= PATIENCE:
            raise Failure(
                "repetition", f"the model keeps calling {brief(calls[0].name, 64)} to no new result: {brief(text)}"
            )

    def _read_on(self, call: ToolCall) -> tuple[str, bool]:
        if call.name != READ_ON:
            return f"Refused: call {call.name} by itself, after you have seen the other results.", False
        args = call.arguments if isinstance(call.arguments, dict) else {}
        made, offset = self.task.calls.get(str(args.get("id"))), args.get("offset")
        if not made or not isinstance(offset, int) or offset < 0:
            return "Refused: give the id and the offset that the result named.", False
        return prompt.result_text(args["id"], made, self.width, offset), True
