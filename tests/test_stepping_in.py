"""Alerts, pauses and takeovers, the notices that tell of them, and people's corrections."""

import asyncio
import hashlib
import hmac
import json
from pathlib import Path

import pytest
from aiohttp import web
from serving import DESK
from support import Witness, cli, cli_json, completion, solo

from catherd import Agent, Contract, InputError, Step, Team, UsageError, Workflow, tool
from catherd.testing import answer, call

NUMBER = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}


@pytest.fixture
async def hook():
    """A receiver of webhooks, which answers with `statuses` first."""

    async def receive(request):
        runner.got.append((request.headers, await request.read()))
        return web.Response(status=runner.statuses.pop(0) if runner.statuses else 200)

    class Hook(web.ServerRunner):
        got, statuses = [], []

    runner = Hook(web.Server(receive))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    runner.url = f"http://127.0.0.1:{runner.addresses[0][1]}/private-path"
    yield runner
    await runner.cleanup()


async def test_two_failed_answers_raise_an_alert_that_stops_nothing(hook):
    notify = {"ops": {"webhook": hook.url, "secret": "signing"}}
    team = solo(answer(n="a"), answer(n="b"), answer(n=1), output=NUMBER, team={"notify": notify})
    assert (await team.run("job")).basis == "verified"
    [(headers, body)] = hook.got
    assert (json.loads(body)["level"], [each["cause"] for each in cli_json("alerts")]) == ("alert", ["rejected"])
    assert headers["x-catherd-signature"] == "sha256=" + hmac.new(b"signing", body, hashlib.sha256).hexdigest()


async def test_a_task_that_takes_three_times_its_usual_raises_an_alert_while_it_works(hook):
    async def body(task):
        while task.input and not hook.got:
            await asyncio.sleep(0.01)
        return {}

    team = Agent("a", run=body, effect="read").team(Contract("job"), notify={"ops": {"webhook": hook.url}})
    async with team:
        await asyncio.gather(*(team.run("job") for _ in range(20)))
        assert (await team.run("job", {"slow": True})).basis == "verified"
    assert [json.loads(body)["text"].count("p95") for _, body in hook.got] == [1]


@pytest.mark.parametrize(("n", "status"), [(5, "succeeded"), (500, "waiting")])
async def test_a_condition_over_the_output_pauses_and_slack_gets_plain_text(hook, n, status):
    accept = {"by": "person", "when": "output.n > 100"}
    team = solo(answer(n=n, note="<!channel>"), accept=accept, team={"notify": {"chat": {"slack": hook.url}}})
    assert ((await team.run("job")).status, len(hook.got)) == (status, n > 100)
    assert all(b"<!channel>" not in body and b"Review needed" in body for _, body in hook.got)


async def test_a_takeover_mails_the_dossier_of_the_whole_chain(mailpit):
    mail = {"email": "ops@example.com", "smtp": f"smtp://127.0.0.1:{mailpit.port}", "sender": "team@example.com"}
    script = call("nothing"), call("escalate", reason="```\n# Stuck")
    team = solo(*script, agent={"escalates": True}, team={"notify": {"mail": mail}})
    result = await team.run("job", {"order": "A1"})
    [sent] = mailpit.messages()
    assert sent["Subject"] == f"Takeover needed: job in run {result.run_id}"
    assert all(text in sent["Text"] for text in ('"order": "A1"', "`nothing` with `{}` was refused", "````"))


async def test_a_notice_outlives_its_process_and_is_tried_until_it_is_taken(hook, monkeypatch):
    monkeypatch.setattr("catherd.flow.notifying.FIRST_PAUSE", 0.2)
    hook.statuses += [500, 503]

    def made():
        return solo(answer(), accept="person", team={"notify": {"ops": {"webhook": hook.url}}})

    await made().run("job")
    assert len(hook.got) == 1
    async with made().working(), asyncio.timeout(20):
        while len(hook.got) < 3:
            await asyncio.sleep(0.02)
    assert len({json.loads(body)["id"] for _, body in hook.got}) == 1
    assert b"private-path" not in b"".join(path.read_bytes() for path in Path(".catherd").iterdir())


@pytest.fixture
def desk(write, server):
    server.script = [completion(final_answer={"cause": "late"})]
    return Team.load(write(DESK))


ORDER = {"order": "A1", "amount": 40, "complaint": "It is cracked."}


@pytest.mark.parametrize(
    ("effects", "message", "lines"),
    [("keep", "We have paid you 40.", []), ("redo", "We have paid you 30.", ["taken back A1 40", "paid A1 30"])],
)
async def test_an_edited_step_neither_loses_nor_silently_repeats_an_effect(desk, server, effects, message, lines):
    run_id = (await desk.run("refund_desk", ORDER)).run_id
    Witness().take()
    with pytest.raises(InputError, match=r"output\.amount"):
        await desk.revise(run_id, "price", {"amount": "30"}, reason="Less.")
    with pytest.raises(UsageError, match="has already had effects: refund"):
        await desk.revise(run_id, "price", {"amount": 30}, reason="Less.")
    result = await desk.revise(run_id, "price", {"amount": 30}, reason="Less.", effects=effects, by="lead")
    assert (result.basis, result.output["message"], Witness().lines, len(server.requests)) == (
        "person",
        message,
        lines,
        1,
    )
    [made] = await desk.corrections()
    assert (made.by, made.was, made.output, made.reason) == ("lead", {"amount": 40}, {"amount": 30}, "Less.")
    with pytest.raises(UsageError, match=f"revised as {result.run_id}"):
        await desk.revise(run_id, "price", {"amount": 20}, reason="Less still.", effects=effects)


def following(step, body, tools=(), **contract):
    """`first`, and then a step whose input does not depend on it."""
    agents = [
        Agent("opener", run=lambda task: {}, effect="read", handles=["first"]),
        Agent("closer", run=lambda task: Witness().add("reversed") or {}, handles=["reverse"]),
        Agent("doer", run=body, handles=["act"], tools=tools),
    ]
    flow = Workflow("flow", steps={"first": Step("first"), "act": Step("act", needs=["first"], **step)})
    return Team(agents, [Contract("first"), Contract("reverse"), Contract("act", **contract)], [flow])


@pytest.mark.parametrize(
    ("step", "lines"), [({}, []), ({"undo": {"contract": "reverse"}}, ["reversed", "sent", "acted"])]
)
async def test_a_redo_repeats_a_python_agent_with_the_same_input_only_once_it_has_been_undone(step, lines):
    send = tool(lambda: Witness().add("sent"), name="send")
    team = following(step, lambda task: task.call("send") or Witness().add("acted") or {}, [send], must_call=["send"])
    run_id = (await team.run("flow")).run_id
    Witness().take()
    result = await team.revise(run_id, "first", {"new": 1}, reason="Other.", effects="redo")
    assert (result.status, Witness().lines) == ("succeeded", lines)


async def test_a_redo_asks_about_a_python_agent_of_whose_work_it_undid_a_part():
    pay = tool(lambda: Witness().add("paid"), name="pay", undo=lambda args, result: Witness().add("undone"))
    team = following({}, lambda task: task.call("pay") or Witness().add("acted") or {}, [pay])
    run_id = (await team.run("flow")).run_id
    Witness().take()
    result = await team.revise(run_id, "first", {"new": 1}, reason="Other.", effects="redo")
    assert (result.status, Witness().take()) == ("waiting", ["undone"])
    result = await team.settle(result.reviews[0].id, happened=False)
    assert (result.status, Witness().lines) == ("succeeded", ["paid", "acted"])


def test_an_override_keeps_to_the_schema_and_is_marked_as_a_persons(desk):
    run_id = cli_json("run", "refund_desk", "--input", json.dumps(ORDER))["run_id"]
    assert "output.message" in cli("override", run_id, "--output", '{"message": 1}', "--reason", "Tone.").stderr
    cli("override", run_id, "--output", '{"message": "Sorry."}', "--reason", "Tone.")
    shown = cli_json("show", run_id)
    assert "refund" in [effect.get("tool") for effect in shown["effects"]]
    assert (shown["basis"], shown["output"], Witness().lines) == ("person", {"message": "Sorry."}, ["paid A1 40"])


def test_a_correction_becomes_a_case_and_an_example_only_when_a_person_accepts_the_diff(desk, server):
    run_id = cli_json("run", "refund_desk", "--input", json.dumps(ORDER))["run_id"]
    cli("revise", run_id, "assess", "--output", '{"cause": "damaged"}', "--reason", "Cracked.", "--effects", "keep")
    before, proposed = Path("team.yaml").read_text(), cli("learn").stdout
    assert ('+      - {"input": {"complaint": "It is cracked."}' in proposed, Path("team.yaml").read_text()) == (
        True,
        before,
    )
    cli("learn", "--yes")
    assert cli_json("eval", "assess")["evaluation"]["wrong"] == 1
    assert 'Right answer: {"cause":"damaged"}' in server.requests[-1]["messages"][0]["content"]
    assert "nothing new" in cli("learn").stdout
