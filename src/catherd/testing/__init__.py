"""For testing your own team: a scripted model, and a way to kill a run at every step."""

from catherd.testing.crashes import every_crash, survive
from catherd.testing.scripted import ScriptedModel, answer, call

__all__ = ["ScriptedModel", "answer", "call", "every_crash", "survive"]
