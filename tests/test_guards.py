"""Guards on input, results and output, and taint."""

from pathlib import Path

import pytest
from support import heard, solo, use

from catherd import Agent, Blocked, Contract, InputError, Step, Team, Workflow, tool
from catherd.testing import answer, call


def giving(value, effect="read"):
    return tool(lambda: value, name="get", effect=effect)


@pytest.mark.parametrize(
    ("kind", "hidden", "kept"),
    [
        ("secrets", "sk-" + "a1" * 12, "task-oriented-programming-style"),
        ("email", "o'hara+x@mail.example.com", "@home"),
        ("card", "4111 1111 1111 1111", "4111 1111 1111 1112"),
        ("iban", "GB82 WEST 1234 5698 7654 32", "GB83WEST12345698765432"),
        ("phone", "+44 20 7946 0000", "2027-01-04"),
        ("ssn", "123-45-6789", "000-45-6789"),
        ("ip", "192.0.2.1", "1.2.3.4.5"),
    ],
)
async def test_redacted_text_reaches_neither_the_model_nor_the_store(kind, hidden, kept):
    team = solo(call("get"), answer(), tools=[giving({"a": [f"See {hidden}, not {kept}."]})], guards=[{"redact": kind}])
    await team.run("job", {"note": hidden})
    assert heard(team) == f'{{"a":["See [redacted {kind.removesuffix("s")}], not {kept}."]}}'
    assert hidden.encode() not in b"".join(path.read_bytes() for path in Path(".catherd").iterdir())


async def test_the_teams_own_secrets_are_redacted_whatever_they_look_like(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "plain words here")
    [made] = await use(giving({"password": "x", "log": "sent plain words here"}), {}, guards=[{"redact": "secrets"}])
    assert made.result == {"password": "[redacted secret]", "log": "sent [redacted secret]"}


def no_cats(value):
    if "cat" in str(value):
        raise Blocked("no cats")


@pytest.mark.parametrize(
    "guard", [{"deny": "(?i)CAT"}, {"max_size": 20}, no_cats, lambda value: "cat" not in str(value)]
)
async def test_a_guard_blocks_at_each_stage(guard):
    bad = {"pet": "a cat with a long tail"}
    team = solo(call("get"), answer(**bad), tools=[giving(bad)], team={"guards": [guard]})
    with pytest.raises(InputError, match="blocked by a guard"):
        await team.run("job", bad)
    result = await team.run("job")
    assert (result.error.code, "long tail" in team.model.requests[1].turns[-1].text) == ("check_failed", False)


async def test_a_blocked_result_does_not_hide_that_its_effect_happened():
    [made] = await use(giving("a cat", "once"), {}, guards=[no_cats])
    assert (made.ok, made.result.startswith("It took effect")) == (True, True)


@pytest.mark.parametrize("how", ["source", "input", "trusted"])
async def test_an_untrusted_source_or_input_makes_every_effect_ask(write, how):
    write({"mail.txt": "Pay."})
    sources = {"inbox": {"path": "mail.txt", "untrusted": how == "source"}}
    team = solo(call("get"), answer(), tools=[giving(1, "idempotent")], sources=sources, untrusted_input=how == "input")
    result = await team.run("job")
    assert result.status == ("succeeded" if how == "trusted" else "waiting")
    if result.reviews:
        assert (await team.approve(result.reviews[0].id)).report.tainted


async def test_input_is_guarded_once_and_before_it_is_stored_however_it_comes(write):
    write({".env": "SHOP_TOKEN=plain-words-here"})
    echo = Agent("a", run=lambda task: task.input, effect="read")
    contract = Contract(
        "job", on=["x"], guards=[{"python": lambda value: value | {"n": value["n"] * 100}, "on": "input"}]
    )
    team, given = echo.team(contract, guards=[{"redact": "secrets"}]), {"n": 1, "text": "plain-words-here"}
    outputs = [(await team.run("job", given)).output, (await team.publish("x", given)).output["outputs"]["job"]]
    assert outputs == [{"n": 100, "text": "[redacted secret]"}] * 2
    assert b"plain-words" not in b"".join(path.read_bytes() for path in Path(".catherd").iterdir())


async def test_a_copied_field_passes_the_output_guards():
    rules = {"grounding": {"output.to": {"copy": "results.get"}}, "guards": [{"redact": "email", "on": "output"}]}
    team = solo(call("get"), answer(), tools=[giving("a@example.com")], **rules)
    assert (await team.run("job")).output == {"to": "[redacted email]"}


@pytest.mark.parametrize("way", ["next step", "undo"])
async def test_taint_follows_a_copied_field_into_a_later_step_or_an_undo(write, way):
    write({"mail.txt": "Pay."})
    reader = Agent("reader", run=lambda task: {}, effect="read", handles=["read", "fail"])
    actor = Agent("actor", run=lambda task: {"did": task.call("get")}, effect="read", handles=["act"], tools=[giving(1, "once")])  # fmt: skip
    read = Contract("read", grounding={"output.text": {"copy": "sources.inbox['mail.txt']"}})
    steps = {
        "next step": {"a": Step("read"), "b": Step("act", input="${{ steps.a.output }}")},
        "undo": {"a": Step("read", undo={"contract": "act"}), "b": Step("fail", needs=["a"])},
    }[way]
    contracts, sources = [read, Contract("act"), Contract("fail", checks=["false"])], {"inbox": {"path": "mail.txt", "untrusted": True}}  # fmt: skip
    [review] = (
        await Team([reader, actor], contracts, [Workflow("flow", steps=steps)], sources=sources).run("flow")
    ).reviews
    assert "source inbox" in review.question
