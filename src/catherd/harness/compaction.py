"""A conversation that nears the model's window is summarised into a fresh one. The journal keeps the original."""

from catherd.harness.asking import Asker
from catherd.harness.messages import Asked
from catherd.harness.task import Task
from catherd.models.base import Conversation, Prompt, Reply, ToolResult, Turn
from catherd.spec.schema import Json
from catherd.spec.values import as_text, brief

WINDOW = 128_000  # assumed for a model whose settings give none
FULL = 0.7
_ASK = (
    "Your memory is nearly full. Call no tool. Write brief notes from which you can go on: "
    "what has been done, every fact and figure that is still needed, and what is left to do."
)
_NOTES: Json = {"type": "object", "properties": {"notes": {"type": "string"}}, "required": ["notes"]}


async def compacted(task: Task, asker: Asker, key: str, talk: Conversation, opening: Turn, window: int) -> Conversation:
    """`talk`, or its successor if it is too long. A step that is in the journal goes as it went."""
    recorded, turns = task.mailbox.get, talk.turns
    if recorded(f"{key}.notes.ask", Asked) is None and (
        recorded(f"{key}.ask", Asked) is not None or talk.estimate() < FULL * window
    ):
        return talk
    # The newest exchange is carried over whole. A call and its results stay or go together.
    is_opening = turns[-1] is opening
    cut = len(turns) - 1 if is_opening else max(at for at, turn in enumerate(turns) if isinstance(turn, Reply))
    if not any(isinstance(turn, Reply) for turn in turns[:cut]):
        return talk
    asked = Conversation(talk.system, talk.tools, [*turns[:cut], Prompt(_ASK)])
    reply = await asker.ask(f"{key}.notes", asked, lambda: {"notes": _NOTES})
    # A fresh conversation must have room to go on, so neither the notes nor the last exchange may fill it.
    notes = brief(reply.text.strip() or " ".join(as_text(call.arguments) for call in reply.calls), window // 2)
    if task.briefing and any(turn is opening for turn in turns[1:]):
        task.briefing.notes, task.briefing.chat = notes, []
    latest = [] if is_opening else [brief(_told(turn), window // (len(turns) - cut)) for turn in turns[cut:]]
    fresh = Prompt("\n\n".join([opening.text, f"Your notes so far:\n{notes}", *latest]))
    return Conversation(talk.system, talk.tools, [fresh])


def _told(turn: Turn) -> str:
    """As text, because some providers bind a reply's reasoning to the conversation that it was given in."""
    if isinstance(turn, Reply):
        return "Then you said: " + ("; ".join(f"{c.name}({as_text(c.arguments)})" for c in turn.calls) or turn.text)
    return f"Result of {turn.name}: {turn.text}" if isinstance(turn, ToolResult) else turn.text
