"""The examples' own logic, on a model that follows the moves that it is offered."""

import json
import re
import shutil

import pytest
from support import ROOT

from catherd import Reply, Team, ToolCall
from catherd.spec.threads import block
from catherd.testing import ScriptedModel, answer, assert_replays


class Obedient:
    """Answers as soon as it may, and takes the first choice of every field."""

    name = "obedient"

    async def complete(self, request):
        moves = request.moves()
        name = "final_answer" if "final_answer" in moves else next(iter(moves))
        fields = moves[name].get("properties", {})
        args = {key: node["enum"][0] for key, node in fields.items() if "enum" in node}
        args |= (
            {"query": "first reply"} if "query" in fields else {"group_by": "category"} if "group_by" in fields else {}
        )
        if "answer" in fields:
            args["answer"] = (re.findall(r"\d+", request.conversation.turns[0].text) or ["unknown"])[0]
        return Reply(calls=[ToolCall(name, args)])


@pytest.fixture
def example():
    """Load a copy of an example. Afterwards, each of its runs must replay with no model and no effect."""
    folders = []

    def load(name, model=None):
        folders.append(shutil.copytree(ROOT / "examples" / name, name, ignore=shutil.ignore_patterns(".catherd")))
        return Team.load(name, models={"default": model or Obedient()})

    yield load
    team = Team.load(*folders, models={"default": "openai:not-there"})
    [run] = block(team.runs())
    assert assert_replays(team, run.run_id).status == run.status


@pytest.mark.parametrize("folder", sorted(path.parent.name for path in ROOT.glob("examples/*/team.yaml")))
def test_every_example_is_free_of_faults(folder):
    assert Team.check(ROOT / "examples" / folder) == []


async def test_the_weekly_report(example):
    output = (await example("support").run("weekly_report")).output
    assert [(row["category"], row["count"]) for row in output["top"]] == [
        ("late_delivery", 11),
        ("double_charge", 8),
        ("gift_card_balance", 6),
    ]
    assert [each["article"] for each in output["advice"]] == ["kb/late-delivery.md", "kb/double-charge.md", None]


@pytest.mark.parametrize(
    ("order", "status", "books"),
    [
        ("A1", "succeeded", ["paid", "told"]),
        ("A2", "waiting", []),
        ("A3", "failed", ["paid", "taken back"]),
        ("A4", "succeeded", []),
    ],
)
async def test_the_refund_desk(example, order, status, books):
    team = example("refunds")
    assert (await team.run("refund_desk", {"order": order, "complaint": "Broken."})).status == status
    assert [
        json.loads(line)["what"] for line in (team.folder / ".catherd/books.jsonl").read_text().splitlines()
    ] == books


async def test_the_research_brief_gives_each_fact_its_source_and_date_and_admits_what_is_unknown(example):
    result = await example("research").run("brief", {"topics": ["employees", "revenue", "patents"]})
    found = [
        (row["answer"], *map(row["evidence"].get, ("standing", "source", "date"))) for row in result.output["brief"]
    ]
    assert found == [
        ("455", "disputed", "filings/2026-08-31-half-year.md", "2026-08-31"),
        ("61", "confirmed", "press/2026-09-14-exports.md", "2026-09-14"),
        ("unknown", "unknown", None, None),
    ]


@pytest.mark.parametrize(
    ("item", "quantity", "status", "last"),
    [
        ("chair", 1, "succeeded", ["A1: mail sent for customer.shipped"]),
        ("lamp", 1, "succeeded", ["A1: mail sent for customer.wants_to_wait"]),
        ("lamp", 11, "waiting", []),
    ],
)
async def test_the_order_agents(example, item, quantity, status, last, capsys):
    order = {"order": "A1", "item": item, "quantity": quantity, "note": "No hurry."}
    assert (await example("orders").publish("order.placed", order, key="A1")).status == status
    assert capsys.readouterr().out.splitlines()[-1:] == last


@pytest.mark.parametrize(
    ("bodies", "error"),
    [(["text == text[::-1]", "text.lower() == text.lower()[::-1]"], None), (["text == 'Level'"], "tool_error")],
)
async def test_the_coder_is_corrected_by_real_tests_and_the_tester_has_more(example, bodies, error):
    model = ScriptedModel(*(answer(code=f"def is_palindrome(text):\n    return {body}") for body in bodies))
    result = await example("coder", model).run("develop")
    assert (result.error and result.error.code, result.usage.model_calls) == (error, len(bodies))
