"""For testing your own team: a scripted model, recorded runs, and a way to kill a run at every step."""

from catherd.testing.crashes import every_crash, survive
from catherd.testing.recorded import assert_replays
from catherd.testing.scripted import ScriptedModel, answer, call

__all__ = ["ScriptedModel", "answer", "assert_replays", "call", "every_crash", "survive"]
