import random
import sqlite3
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import solo

from catherd import ModelError, tool
from catherd.insight.drift import compare, pick, watch
from catherd.insight.metrics import Metrics
from catherd.insight.planes import planes
from catherd.spec.models import Price
from catherd.spec.watch import DAY, Watch
from catherd.testing import answer, call


@tool(approval="args.amount > 100")
def pay(amount: int) -> str:
    return "paid"


def samples(text):
    found = [s for family in text_string_to_metric_families(text.decode()) for s in family.samples]
    return lambda name, /, **labels: sum(
        s.value for s in found if s.name == f"catherd_{name}" and labels.items() <= s.labels.items()
    )


def payer():
    def first(talk):
        text = talk.turns[0].text
        return ModelError("down") if "13" in text else call("pay", amount=500 if "500" in text else 5)

    team = solo(first, call("made_up"), answer(ok=False), answer(ok=True), tools=[pay], checks=["output.ok"])
    team.model.price = Price(input=1000.0, output=1000.0)
    return team


async def test_the_three_planes_count_each_record_once():
    async with payer() as team:
        await team.run("job", {"n": 1})  # before the counting began
        metrics = Metrics(team)
        done = [await team.run("job", {"n": n}) for n in (2, 13, 500)]
        await metrics.text()
        value = samples(await metrics.text())
        assert value("messages_total", contract="job", kind="task") == 3
        assert value("task_failures_total", contract="job", cause="model_error") == 1
        assert value("run_outcomes_total", name="job", outcome="verified") == 1
        assert value("model_calls_total", agent="worker") == sum(r.usage.model_calls for r in done) == 6
        assert value("tokens_total") == sum(r.usage.input_tokens + r.usage.output_tokens for r in done)
        assert value("cost_dollars_total") == pytest.approx(sum(r.usage.cost for r in done))
        assert value("tool_calls_total", tool="unknown", outcome="refused") == 1
        assert value("checks_total", check="output.ok", outcome="failed") == 1
        assert value("agent_tasks", agent="worker", state="waiting") == 1
        assert value("open_reviews", kind="approval") == value("unfinished_runs", status="waiting") == 1

        await team.approve(done[2].reviews[0].id, args={"amount": 50})
        await team.submit("job")
        value = samples(await metrics.text())
        assert value("decisions_total", kind="approval", outcome="edited") == 1
        assert value("model_calls_total", agent="worker") == 9
        assert value("task_duration_seconds_count", contract="job") == 3
        assert (value("open_reviews"), value("unfinished_runs", status="running")) == (0, 1)


async def test_the_charts_hold_the_same_facts():
    async with payer() as team:
        for n in (2, 13, 500):
            await team.run("job", {"n": n})
        found = await planes(team, 600, 10)
    charts = {chart["title"]: chart["series"] for plane in found["planes"] for chart in plane["charts"]}
    assert [plane["name"] for plane in found["planes"]] == ["messages", "agents", "decisions"]
    assert found["times"][-1] <= time.time() and len(found["times"]) == 10
    assert sum(charts["Tasks by contract"]["job"]) == 3
    assert {name: sum(row) for name, row in charts["Outcomes"].items()} == {"verified": 1, "failed": 1}
    assert charts["Model time, p95"]["worker"][0] is None
    assert found["planes"][1]["tables"][0]["rows"][0][:4] == ["worker", 0, 0, 1]


def labelled(rng, size, share):
    rest = ["late", "damaged", "other"]
    return [["fraud" if rng.random() < share else rng.choice(rest)] for _ in range(size)]


def alerts(make_before, make_after):
    rule, rngs = Watch(fields=["label"]), map(random.Random, range(100))
    return sum(compare("c", "label", make_before(rng), make_after(rng), rule).shifted for rng in rngs)


def test_a_share_that_goes_from_12_to_35_percent_raises_an_alert():
    assert alerts(lambda rng: labelled(rng, 1400, 0.12), lambda rng: labelled(rng, 200, 0.35)) == 100


@pytest.mark.parametrize("size", [15, 200])
def test_periods_with_no_shift_seldom_raise_one(size):
    assert alerts(lambda rng: labelled(rng, 7 * size, 0.12), lambda rng: labelled(rng, size, 0.12)) <= 5


def test_numbers_are_compared_as_distributions():
    def normal(mean):
        return lambda rng: [[rng.gauss(mean, 10)] for _ in range(200)]

    assert alerts(normal(50), normal(50)) <= 5
    assert alerts(normal(50), normal(58)) >= 99


def test_a_certain_but_tiny_shift_raises_none():
    before, after = [["a"]] * 5000 + [["b"]] * 45000, [["a"]] * 6000 + [["b"]] * 44000
    found = compare("c", "f", before, after, Watch(fields="f"))
    assert found.p < 1e-6 and not found.shifted


def test_a_field_is_a_path_through_objects_and_lists():
    output = {"top": [{"kind": "a"}, {"kind": "b"}, {}], "tags": ["x", "y"], "output": 1}
    assert pick(output, "top.kind") == pick(output, "output.top.kind") == ["a", "b"]
    assert (pick(output, "tags"), pick(output, "none"), pick("text", "output")) == (["x", "y"], [], ["text"])


async def test_drift_is_read_from_the_journal_and_shown_as_a_metric():
    team = solo(lambda talk: answer(label="fraud" if "true" in talk.turns[0].text else "late"), watch="label")
    async with team:
        for n in range(200):
            await team.run("job", {"fraud": n % 100 < 12})
        with sqlite3.connect(team.store) as store:
            store.execute("UPDATE journal SET at = at - ?", (2 * DAY,))
        store.close()
        assert (await watch(team))[0].p is None
        for n in range(100):
            await team.run("job", {"fraud": n < 35})
        [found] = await watch(team)
        assert (found.shifted, found.before, found.after) == (True, 200, 100)
        assert found.change == "fraud went from 12% to 35%"
        assert samples(await Metrics(team).text())("drift", contract="job", field="label") == 1
