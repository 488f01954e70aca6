import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from catherd import Agent, Contract, InputError, NotDone, Step, Team, Workflow

NUMBER = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}


def flows(*workflows, contracts=(), body=None):
    async def double(task):
        if task.input["n"] < 0:
            raise NotDone("negative")
        return {"n": task.input["n"] * 2}

    doubler = Agent("doubler", run=body or double, effect="read", handles=["double"])
    return Team([doubler], [Contract("double", input=NUMBER, output=NUMBER), *contracts], workflows)


def double(source, **more):
    return Step("double", input="${{ " + source + " }}", **more)


async def test_steps_wait_for_what_their_expressions_read():
    steps = {
        "c": double("{'n': steps.a.output.n + steps['b'].output.n}"),
        "a": double("input"),
        "b": double("steps.a.output"),
    }
    assert (await flows(Workflow("w", steps=steps)).run("w", {"n": 1})).output == {"n": 12}


async def test_what_follows_a_skipped_step_is_skipped_unless_it_has_its_own_condition():
    steps = {
        "big": double("input", when="input.n > 10"),
        "after": double("steps.big.output"),
        "join": double("steps.big.status == 'skipped' ? input : steps.big.output", when=True),
    }
    team = flows(Workflow("w", steps=steps))
    assert (await team.run("w", {"n": 1})).output == {"after": None, "join": {"n": 2}}
    assert (await team.run("w", {"n": 11})).output == {"after": {"n": 44}, "join": {"n": 44}}


@pytest.mark.parametrize(
    ("workflow", "step", "most"),
    [({}, {}, 8), ({"parallel": 3}, {}, 3), ({}, {"parallel": 20}, 20), ({}, {"parallel": 1}, 1)],
)
async def test_a_mapped_step_keeps_its_order_and_its_bound(workflow, step, most):
    running, peak = set(), []

    async def slow(task):
        running.add(task.id)
        peak.append(len(running))
        await asyncio.sleep(0.02 if task.input["n"] % 2 else 0.01)
        running.remove(task.id)
        return task.input

    each = Step("double", for_each="input.all", input={"n": "${{ item + index }}"}, **step)
    team = flows(Workflow("w", steps={"each": each}, **workflow), body=slow)
    assert (await team.run("w", {"all": [100] * 30})).output == [{"n": 100 + n} for n in range(30)]
    assert max(peak) == most
    assert (await team.run("w", {"all": []})).output == []


async def test_a_workflow_that_handles_a_contract_is_checked_and_can_be_a_step():
    inner = Workflow("twice", handles=["quadruple"], steps={"a": double("input"), "b": double("steps.a.output")})
    outer = Workflow("w", steps={"q": Step("quadruple", input="${{ input }}")})
    team = flows(inner, outer, contracts=[Contract("quadruple", input=NUMBER, checks=["output.n < 10"])])
    assert (await team.run("w", {"n": 2})).output == {"n": 8}
    error = (await team.run("w", {"n": 3})).error
    assert (error.code, error.task) == ("check_failed", "w/q")
    with pytest.raises(InputError, match=r"input\.n"):
        await team.run("twice", {"n": "x"})


@pytest.mark.parametrize(
    ("step", "code", "text"),
    [
        (double("{'n': 'x'}"), "invalid_input", "step s: input.n"),
        (double("input.nothing"), "bad_expression", "nothing"),
        (double("input", when="input.n"), "bad_expression", "true or false"),
        (Step("double", for_each="input.n"), "bad_expression", "must give a list"),
        (double("{'n': -1}"), "not_done", "negative"),
    ],
)
async def test_a_failure_says_where_the_workflow_stopped(step, code, text):
    error = (await flows(Workflow("w", steps={"s": step})).run("w", {"n": 1})).error
    assert error.code == code
    assert text in error.message


async def test_a_failure_stops_the_other_branches_and_none_outlives_the_run():
    async def body(task):
        await asyncio.sleep(task.input["n"])
        raise ValueError("broken")

    team = flows(Workflow("w", steps={"slow": double("{'n': 600}"), "bad": double("{'n': 0}")}), body=body)
    result = await team.run("w")
    assert (result.error.task, result.error.message) == ("w/bad", "ValueError: broken")
    assert (await team.trace(result.run_id)).tasks["w/slow"].report.error.code == "cancelled"


async def test_an_optional_step_may_fail_and_the_result_is_marked():
    steps = {"a": double("{'n': -1}", optional=True), "b": double("{'n': 1}", when="steps.a.status == 'failed'")}
    result = await flows(Workflow("w", steps=steps)).run("w")
    assert (result.output, result.basis) == ({"n": 2}, "degraded")


async def test_a_filled_in_value_is_never_read_as_a_template():
    echo = Agent("echo", run=lambda task: task.input, effect="read", handles=["echo"])
    step = Step("echo", input={"text": "{braces} ${{ input.text }} ${{ {'a': {'b': '}}'}}.a.b }}"})
    result = await Team([echo], [Contract("echo")], [Workflow("w", steps={"s": step})]).run(
        "w", {"text": "${{ 1 + 1 }}"}
    )
    assert result.output == {"text": "{braces} ${{ 1 + 1 }} }}"}


@given(st.lists(st.sets(st.integers(0, 8)), min_size=1, max_size=9), st.integers(1, 4))
def test_any_graph_runs_each_step_once_and_after_its_needs(edges, width):
    order = []

    async def note(task):
        await asyncio.sleep(0.001 * (task.input["n"] % 3))
        order.append(task.input["n"])
        return task.input

    needs = [[m for m in before if m < n] for n, before in enumerate(edges)]
    steps = {f"s{n}": Step("double", input={"n": n}, needs=[f"s{m}" for m in before]) for n, before in enumerate(needs)}
    assert flows(Workflow("w", steps=steps, parallel=width), body=note).run_sync("w").status == "succeeded"
    assert sorted(order) == list(range(len(edges)))
    assert all(order.index(m) < order.index(n) for n, before in enumerate(needs) for m in before)


async def test_runs_that_are_waited_for_keep_their_turn_on_a_full_worker():
    worked = []

    async def body(task):
        worked.append(task.input["n"])
        await asyncio.sleep(0.01)
        return {}

    team = Agent("a", run=body, effect="read").team(Contract("job"))
    async with team.working(slots=1):
        ids = [await team.submit("job", {"n": n}) for n in range(8)]
        await team.wait(ids[-1], 30)
    assert worked == list(range(8))
