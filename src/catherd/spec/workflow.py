"""A workflow is a graph of steps with no cycles."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, field
from functools import cached_property
from typing import Annotated, Any

from pydantic.dataclasses import dataclass

from catherd.spec.errors import Where
from catherd.spec.expression import Expression, ExpressionError, expression, inside, templates
from catherd.spec.fields import DECLARED, Condition, Flag, Listed, Positive
from catherd.spec.limits import Limits
from catherd.spec.together import Wait

STEP = ("input", "steps")
ITEM = (*STEP, "item", "index")


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Compensation:
    """The task that undoes a step. Its input can use the step's `output`."""

    contract: str
    input: Any = "${{ output }}"


@dataclass(frozen=True, config=DECLARED)
class Step:
    """One task, one for each item of a list, or a wait for an event."""

    contract: str = ""
    _: KW_ONLY
    agent: str | None = None
    input: Any = None
    needs: Annotated[Sequence[str], Listed] = ()
    when: Condition | None = None
    for_each: str | None = None
    stream: Flag = False
    parallel: Positive | None = None
    wait: Wait | None = None
    optional: Flag = False
    undo: Compensation | None = None

    def texts(self) -> Iterator[tuple[Where, str, tuple[str, ...], bool]]:
        """Each text that holds CEL: its place, the text, its variables, and whether it is a template."""
        variables = ITEM if self.for_each else STEP
        for key, text in (("when", self.when), ("for_each", self.for_each)):
            if text is not None:
                yield (key,), text, STEP, False
        for where, text in templates(self.input, ("input",)):
            yield where, text, variables, True
        for where, text in templates(self.wait and self.wait.key, ("wait", "key")):
            yield where, text, variables, True
        for where, text in templates(self.undo and self.undo.input, ("undo", "input")):
            yield where, text, (*variables, "output"), True

    @cached_property
    def waits_for(self) -> frozenset[str]:
        """The steps in `needs`, and those that its expressions read."""
        names = set(self.needs)
        for _, text, variables, is_template in self.texts():
            with suppress(ExpressionError):  # lint reports it, with its place
                names.update(*(found.members("steps") for found in compiled(text, variables, is_template)))
        return frozenset(names)

    @cached_property
    def reads_all(self) -> bool:
        """Whether an expression uses `steps` as a whole, and so can see any step that has ended."""
        found = [each for _, text, variables, template in self.texts() for each in compiled(text, variables, template)]
        return any(None in each.reads.get("steps", ()) for each in found)


def compiled(text: str, variables: tuple[str, ...], is_template: bool) -> list[Expression]:
    return inside(text, variables) if is_template else [expression(text, variables)]


@dataclass(frozen=True, config=DECLARED)
class Workflow:
    """Steps that start as soon as the steps that they need have ended."""

    name: str
    _: KW_ONLY
    steps: Mapping[str, Step] = field(default_factory=dict)
    output: Any = None
    handles: Annotated[Sequence[str], Listed] = ()
    parallel: Positive = 8
    limits: Limits = field(default_factory=Limits)
