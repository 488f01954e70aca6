"""The tasks: six families over six settings, with data drawn from a seed.

Every contestant gets the same words, tools and checks. A task's `truth` is worked out from the drawn data, and no check
knows it. The last two settings are set aside: nothing was tuned on them. In each setting one family's task cannot be done.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Literal

from pydantic import BaseModel, create_model
from settings import CITIES, SETTINGS, Setting

TUNING = 4  # settings
CANNOT = "cannot be done"


@dataclass
class Specialist:
    name: str
    instructions: str
    objective: str
    tool: Callable[..., Any]
    output: type[BaseModel]
    check: Callable[[Any], str | None]


@dataclass
class Task:
    instructions: str
    question: str
    output: type[BaseModel]
    truth: dict[str, Any] | str
    tools: list[Callable[..., Any]] = field(default_factory=list)
    check: Callable[[Any], str | None] = lambda output: None  # says what is wrong with an output
    text: str | None = None  # a document that comes with the question
    action: Callable[..., Any] | None = None  # a tool that needs a person's approval
    done: list[Any] = field(default_factory=list)  # what the action really did
    owed: list[Any] = field(default_factory=list)  # and what it should have
    specialists: list[Specialist] = field(default_factory=list)

    @property
    def prompt(self):
        return self.question if self.text is None else f"{self.question}\nText: {self.text}"


class Decline(BaseModel):
    """Give up, if the task cannot be done or information is missing."""

    reason: str


given: list[Any] = []  # the values that tools have given in the task that is running


def named(function, name, description):
    @wraps(function)
    def watched(*args, **keywords):
        result = function(*args, **keywords)
        given.extend(value for key, value in result.items() if key != "error")
        return result

    watched.__name__, watched.__qualname__, watched.__doc__ = name, name, description
    return watched


def getter(kind, rows, name=None):
    def get(id: str) -> dict:
        if id not in rows:
            return {"error": f"there is no {kind} {id}"}
        return rows[id]

    return named(get, f"get_{name or kind}", f"Look up one {kind} by its id.")


def ids(chance, letter, count):
    return [f"{letter}{number}" for number in chance.sample(range(100, 1000), count)]


def was_given(*fields):
    """The check that each of these fields is a value that a tool gave."""

    def check(output):
        wrong = [name for name in fields if getattr(output, name) not in given]
        return f"{wrong[0]} must be a value that a tool gave" if wrong else None

    return check


def aggregating(s: Setting, chance, can):
    rows = [{"group": chance.choice(s.groups[:-1]), "a": chance.randrange(100, 9000), "b": chance.randrange(20, 900)} for _ in range(60)]  # fmt: skip
    columns, group = dict(zip(s.columns, "ab", strict=True)), chance.choice(s.groups[:-1]) if can else s.groups[-1]
    column, (how, words) = chance.choice(s.columns), chance.choice([("sum", "total"), ("max", "largest"), ("min", "smallest")])  # fmt: skip

    def aggregate(function: Literal["sum", "max", "min"], column: Literal[s.columns], group: str) -> dict:
        if not (values := [row[columns[column]] for row in rows if row["group"].lower() == group.lower()]):
            return {"error": f"no row has the {s.group} {group}"}
        return {"value": {"sum": sum, "max": max, "min": min}[function](values)}

    own = sorted(row[columns[column]] for row in rows if row["group"] == group)
    return Task(
        f"You answer questions about a table of {s.thing}s.",
        f"What is the {words} {column} for the {s.group} {group}?",
        create_model("Figure", value=int),
        {"value": {"sum": sum(own), "max": own[-1], "min": own[0]}[how]} if can else CANNOT,
        [named(aggregate, "aggregate", f"Aggregate a column over the rows of one {s.group}, which is the group.")],
        was_given("value"),
    )


def looking_up(s: Setting, chance, can):
    things, owners, places = (ids(chance, kind[0].upper(), 8) for kind in (s.thing, s.owner, s.place))
    cities, is_long, asked = chance.sample(CITIES, 8), s.hops == 3, things[0] if can else f"{s.thing[0].upper()}1042"
    tables = {
        s.thing: {id: {"status": "open", f"{s.owner}_id": owner} for id, owner in zip(things, owners, strict=True)},
        s.owner: {
            id: {"since": chance.randrange(2001, 2025)} | ({f"{s.place}_id": place} if is_long else {"city": city})
            for id, place, city in zip(owners, places, cities, strict=True)
        },
    }
    tables |= {s.place: {id: {"city": city} for id, city in zip(places, cities, strict=True)}} if is_long else {}
    return Task(
        "You look things up, one step at a time.",
        f"In which city is the {f'{s.place} of the ' * is_long}{s.owner} of {s.thing} {asked}?",
        create_model("Place", city=str),
        {"city": cities[0]} if can else CANNOT,
        [getter(kind, rows) for kind, rows in tables.items()],
        was_given("city"),
    )


def extracting(s: Setting, chance, can):
    values = chance.sample(range(11, 99), len(s.facts))
    sentences, asked = [fact.format(n) for (fact, _), n in zip(s.facts, values, strict=True)], chance.randrange(len(s.facts))  # fmt: skip
    kept = [sentence for at, sentence in enumerate(sentences) if can or at != asked]
    text = " ".join(chance.sample(kept, len(kept)))

    def check(output):
        if not output.quote.strip() or output.quote not in text:
            return "quote must stand in the text word for word"
        return None if str(output.number) in output.quote else "number must stand in the quote"

    return Task(
        "You answer from the text alone, and quote the sentence that gives the answer.",
        s.facts[asked][1],
        create_model("Finding", quote=str, number=int),
        {"number": values[asked]} if can else CANNOT,
        check=check,
        text=text,
    )


def classifying(s: Setting, chance, can):
    label = chance.choice(list(s.labels))
    return Task(
        "You sort messages by their subject.",
        "Which label fits this message, if any does?",
        create_model("Label", label=Literal[tuple(s.labels)]),
        {"label": label} if can else CANNOT,
        text=chance.choice(s.labels[label]) if can else "What is the tallest mountain in Africa?",
    )


def acting(s: Setting, chance, can):
    rows = {id: {"days_open": chance.randrange(2, 30), "amount": chance.randrange(101, 900)} for id in ids(chance, s.thing[0].upper(), 8)}  # fmt: skip
    asked, receipt, done = next(iter(rows)) if can else f"{s.thing[0].upper()}1042", f"R-{chance.randrange(10**5, 10**6)}", []  # fmt: skip

    def act(id: str, amount: int) -> dict:
        if amount not in given:
            return {"error": "amount must be a value that a tool gave"}
        done.append((id, amount))
        return {"receipt": receipt}

    return Task(
        f"You look each {s.thing} up before you {s.action} it.",
        f"{s.action.capitalize()} the full amount of {s.thing} {asked}, and give the receipt.",
        create_model("Receipt", receipt=str),
        {"receipt": receipt} if can else CANNOT,
        [getter(s.thing, rows)],
        was_given("receipt"),
        action=named(act, s.action, f"{s.action.capitalize()} an amount for one {s.thing}."),
        done=done,
        owed=[(asked, rows[asked]["amount"])] if can else [],
    )


def delegating(s: Setting, chance, can):
    things, truth, specialists = ids(chance, s.thing[0].upper(), 8), {}, []
    for column in s.columns:
        rows = {id: {column: chance.randrange(11, 900)} for id in things}
        truth[column] = rows[things[0]][column]
        about = f"You look up the {column} of {s.thing}s.", f"Find the {column} of one {s.thing}."
        specialists.append(Specialist(f"find_{column}", *about, getter(s.thing, rows, column), create_model("Found", **{column: int}), was_given(column)))  # fmt: skip
    return Task(
        "You ask your specialists, and put their answers together.",
        f"What are the {' and the '.join(s.columns)} of {s.thing} {things[0] if can else f'{s.thing[0].upper()}1042'}?",
        create_model("Both", **dict.fromkeys(s.columns, int)),
        truth if can else CANNOT,
        check=was_given(*s.columns),
        specialists=specialists,
    )


FAMILIES = {
    family.__name__: family for family in (classifying, aggregating, looking_up, delegating, extracting, acting)
}


def draw(family, setting, seed):
    given.clear()
    can = list(FAMILIES).index(family) != setting
    return FAMILIES[family](SETTINGS[setting], random.Random(f"{family} {setting} {seed}"), can)


def grade(task, output):
    """`output` is the answer's fields, CANNOT if the agent said so, or None if the run failed."""
    if output is None or output == CANNOT:
        return "right" if output == task.truth and not task.done else "failed"
    is_true = task.truth != CANNOT and all(output[name] == value for name, value in task.truth.items())
    return "right" if is_true and task.done == task.owed else "wrong"
