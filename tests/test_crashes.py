"""Real processes, killed with SIGKILL. A file is the witness of what really happened."""

import gc
import os
import random
from collections import Counter

import pytest
from support import Witness

from catherd import Agent, Contract, Step, Team, ToolContext, Workflow, tool
from catherd.testing import ScriptedModel, answer, call, every_crash, survive

SCHEDULES = int(os.environ.get("CRASH_SCHEDULES", "25"))


def test_a_run_killed_at_each_position_resumes_to_the_same_result_and_repeats_no_recorded_model_call():
    witness = Witness()

    class Noting(ScriptedModel):
        async def complete(self, request):
            talk = request.conversation
            step = f"{talk.turns[0].text[-8:]} {len(talk.turns)}"
            [run] = await self.team.runs(limit=1)
            replies = [r for r in await self.team.records(run.run_id) if r.kind == "reply" and not r.value.get("lost")]
            witness.add("repeated" if step in [r.value["reply"].get("text") for r in replies] else "new")
            reply = await super().complete(request)
            reply.text = step
            return reply

    def make():
        model = Noting(call("add", n=1), [call("add", n=2), call("nope")], answer(n=0), answer(n=3))
        agent = Agent("a", model=model, handles=["job"], tools=[tool(lambda n: n + 1, name="add", effect="read")])
        job = Contract("job", objective="Add.", checks=["output.n == results.add"])
        steps = {"a": Step("job", for_each="[{'n': 1}, {'n': 2}]"), "b": Step("job", input="${{ steps.a.output[1] }}")}
        flow = Workflow("w", steps=steps, output="${{ [steps.a.output, steps.b.output] }}", limits={"tokens": 100_000})
        model.team = Team([agent], [job], [flow])
        return model.team

    results = list(every_crash(make, "w"))
    assert len(results) > 40
    assert [(r.output, r.usage.tool_calls) for r in results] == [([[{"n": 3}] * 2, {"n": 3}], 6)] * len(results)
    assert set(witness.lines) == {"new"}


def shop(witness, *, fails, reconciles, mortal=lambda: None):
    """Two payments in parallel, one of which needs approval, then a mail. If it `fails`, all is undone."""

    def act(line):
        mortal()
        witness.add(line)
        mortal()

    def reconcile(args):
        return "receipt" if f"pay {args['order']}" in witness.lines else None

    @tool(
        approval="args.amount > 100",
        undo=lambda args, result: act(f"undo {args['order']}"),
        **({"reconcile": reconcile} if reconciles else {}),
    )
    def refund(order: str, amount: float) -> str:
        act(f"pay {order}")
        return "receipt"

    @tool(effect="idempotent")
    def stamp(context: ToolContext) -> None:
        witness.add(f"stamp {context.idempotency_key}")

    async def cashier(task):
        await task.call("stamp")
        return {"receipt": await task.call("refund", order="B", amount=500)}

    pay = call("refund", order="A", amount=50)
    agents = [
        Agent("clerk", model=ScriptedModel(pay, pay, answer()), handles=["small"], tools=[refund]),
        Agent("cashier", run=cashier, effect="read", handles=["large"], tools=[refund, stamp]),
        Agent("mailer", run=lambda task: act("mail") or {}, handles=["mail"]),
        Agent("sorry", run=lambda task: act("sorry") or {}, handles=["sorry"]),
    ]
    steps = {"a": Step("small"), "b": Step("large"), "m": Step("mail", needs=["a", "b"], undo={"contract": "sorry"})}
    contracts = [Contract(name, objective="Work.") for name in ("small", "large", "mail", "sorry")]
    flow = Workflow("w", steps=steps, handles=["all"])
    return Team(agents, [*contracts, Contract("all", checks=[str(not fails).lower()])], [flow])


def honest(witness):
    """A person who approves, and who looks at the witness to settle a doubt."""

    def decide(team, review):
        if review.kind == "approval":
            return team.approve(review.id)
        line = {"mailer": "mail", "sorry": "sorry"}.get(review.tool)
        line = line or f"{'undo' if review.question.startswith('Undoing') else 'pay'} {review.args['order']}"
        return team.settle(review.id, happened=line in witness.lines, result={} if " " not in line else "receipt")

    return decide


def assert_exactly_once(result, lines, fails):
    stamps = {line for line in lines if line.startswith("stamp")}
    lines = [line for line in lines if line not in stamps]
    done = ["pay A", "pay B", "mail"]
    assert (result.status, len(stamps)) == ("failed" if fails else "succeeded", 1)
    assert Counter(lines) == Counter([*done, "sorry", "undo A", "undo B"] if fails else done)
    if fails:
        assert lines[3:] == ["sorry", *(line.replace("pay", "undo") for line in reversed(lines[:2]))]


@pytest.mark.parametrize(("fails", "reconciles"), [(False, True), (True, False)])
def test_a_kill_at_any_commit_never_pays_or_undoes_twice(fails, reconciles):
    witness = Witness()
    for result in every_crash(lambda: shop(witness, fails=fails, reconciles=reconciles), "w", decide=honest(witness)):
        assert_exactly_once(result, witness.take(), fails)


@pytest.mark.parametrize("seed", range(SCHEDULES))
def test_seeded_schedules_of_kills_inside_and_between_effects(seed):
    chance, witness, moments = random.Random(seed), Witness(), Witness("moments.txt")
    fails, reconciles = chance.random() < 0.6, chance.random() < 0.5
    fatal = set(chance.sample(range(1, 16), chance.randrange(4)))

    def mortal():
        moments.add("")
        if len(moments.lines) in fatal:
            os.kill(os.getpid(), 9)

    kills = [chance.randrange(40) for _ in range(chance.randint(1, 5))] + [10**6] * len(fatal)
    result, _ = survive(
        lambda: shop(witness, fails=fails, reconciles=reconciles, mortal=mortal),
        "w",
        kills=kills,
        decide=honest(witness),
    )
    assert_exactly_once(result, witness.lines, fails)


def test_a_life_leaves_the_garbage_that_it_inherited_alone(request):
    class Threaded:
        """Like a DuckDB connection, it cannot be closed in a fork."""

        def __del__(self):
            if os.getpid() != parent:
                os._exit(1)

    def make():
        gc.collect()
        return Agent("a", run=lambda task: {}, effect="read").team(Contract("job"))

    parent, garbage = os.getpid(), Threaded()
    gc.disable()
    request.addfinalizer(gc.enable)
    garbage.cycle = garbage
    del garbage
    assert survive(make, "job", kills=[])[0].status == "succeeded"
