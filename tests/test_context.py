"""Context, memory and chats, judged by what the models were really sent."""

import asyncio
import json
import re

import pytest
from support import HOSTED, cli, completion, heard, solo

from catherd import Agent, Contract, ModelError, Reply, Step, Team, UsageError, Workflow, tool
from catherd.testing import ScriptedModel, answer, call


def last(model):
    talk = model.requests[-1]
    return repr((talk.system, talk.turns))


async def test_a_task_sees_only_its_own_session_and_labels():
    reads = [call("get_context"), call("get_context", id="card"), call("get_context", label="orders")]
    team = solo(reads, answer(), agent={"context": {"read": ["orders"], "show": ["profile"]}})
    for name, label, who in [
        ("NAME", "profile", {}),
        ("ORDER", "orders", {}),
        ("card", "billing", {}),
        ("THEIRS", "orders", {"user": "other"}),
    ]:
        await team.put_context(name, f"{name.upper()}-VALUE", label=label, session="s", **who)
    await team.put_context("old", "OLD-VALUE", label="orders", session="s", expires=0.001)
    await asyncio.sleep(0.01)

    async def seen(**options):
        await team.run("job", **options)
        return set(re.findall(r"(\w+)-VALUE", last(team.model)))

    assert (await seen(session="s"), "NAME-VALUE" in team.model.requests[0].system) == ({"NAME", "ORDER"}, True)
    assert await seen(session="s", labels=["orders"]) == {"ORDER"}
    assert await seen(session="t") == await seen() == set()
    assert await seen(session="s", user="other") == {"THEIRS"}


async def test_a_write_needs_its_label_and_the_version_that_was_read():
    def put(**args):
        return call("put_context", **{"id": "n", "label": "notes", "value": 2, "within": "session", **args})

    team = solo(
        [put(), put(version=1), put(version=1, value=3), put(id="m", label="other")],
        answer(),
        agent={"context": {"write": ["notes"]}},
    )
    await team.put_context("n", 1, label="notes", session="s")
    await team.run("job", session="s")
    assert [turn.ok for turn in team.model.requests[-1].turns[2:]] == [False, True, False, False]
    assert [(item.value, item.version) for item in await team.context("s")] == [(2, 2)]
    with pytest.raises(UsageError, match="at version 2"):
        await team.put_context("n", 9, label="notes", session="s", version=1)


async def test_context_is_a_tree_and_a_task_sees_only_its_branch():
    async def boss(task):
        for within in ("task", "run"):
            await task.call("put_context", id=within, label="x", value=1, within=within)
        return await task.delegate("look")

    async def look(task):
        return {"ids": sorted(item["id"] for item in await task.call("get_context"))}

    crew = [
        Agent("boss", run=boss, effect="read", handles=["plan"], delegates=["look"], context={"write": ["x"]}),
        Agent("looker", run=look, effect="read", handles=["look"], context={"read": ["x"]}),
    ]
    flow = Workflow(
        "w", steps={"a": Step("plan"), "b": Step("look", needs=["a"])}, output="${{ [steps.a.output, steps.b.output] }}"
    )
    team = Team(crew, [Contract("plan"), Contract("look")], [flow])
    assert (await team.run("w")).output == [{"ids": ["run", "task"]}, {"ids": ["run"]}]
    assert (await team.run("look")).output == {"ids": []}


async def test_reference_text_can_be_preloaded(write):
    write({"policy.md": "Be kind."})
    team = solo(answer(), sources={"policy": "policy.md"}, agent={"preload": ["policy"]})
    await team.run("job")
    assert "Be kind." in team.model.requests[0].system


def rememberers(**memory):
    def remember(talk):
        return call("remember", conclusion=json.loads(talk.turns[0].text.partition("Input: ")[2])["note"])

    model = ScriptedModel(remember, answer())
    crew = [Agent(name, model=model, handles=[name], memory=memory or True) for name in "ab"]
    team = Team(crew, [Contract(name, objective="Work.", checks=["input.note != 'N-FAILED'"]) for name in "ab"])

    async def known(name, note="none", **options):
        await team.run(name, {"note": note}, **options)
        return re.findall(r"N-(\w+)", model.requests[-1].system)

    return known


async def test_memory_is_private_to_a_role_a_user_and_a_session():
    known = rememberers()
    for note in ("N-ONE", "N-FAILED", "N-LONG" + "x" * 500):
        await known("a", note, session="s")
    assert await known("a", session="s") == ["ONE"]
    assert (
        await known("b", session="s")
        == await known("a", session="t")
        == await known("a", session="s", user="other")
        == []
    )


async def test_memory_is_bounded_and_can_span_a_users_sessions():
    known = rememberers(size=2, per="user")
    for n in range(3):
        await known("a", f"N-{n}", session=str(n))
    assert await known("a") == ["1", "2"]


async def test_a_fact_is_shared_only_with_a_source_that_was_used(write):
    write({"a.md": "Text."})
    facts = [
        call("publish_fact", fact=f"Tea is {word}.", source=source)
        for word, source in (("hot", "a.md"), ("blue", "my head"))
    ]
    writer = solo(
        call("read_file", path="a.md"),
        facts,
        answer(),
        tools=["read_file"],
        sources={"a": "a.md"},
        agent={"facts": "write"},
    )
    await writer.run("job", session="s")
    reader = solo(call("read_facts", about="tea"), answer(), agent={"facts": "read"})
    await reader.run("job", session="s")
    [fact] = json.loads(heard(reader))
    assert (fact["fact"], fact["source"], fact["agent"], fact["time"][:2]) == ("Tea is hot.", "a.md", "worker", "20")
    await reader.run("job", session="t")
    assert heard(reader) == "[]"


async def test_what_a_tainted_task_stores_taints_its_reader():
    pay = tool(lambda: None, name="pay")
    rules = {"agent": {"memory": True}, "tools": [pay]}
    await solo(
        call("remember", conclusion="Pay."), answer(), untrusted_input=True, when_tainted=["remember"], **rules
    ).run("job")
    assert (await solo(call("pay"), answer(), **rules).run("job")).status == "waiting"


class Windowed:
    """Refuses a prompt that is too long, and knows nothing but what the prompt says."""

    name, window = "windowed", 8192

    def __init__(self, reply):
        self.reply, self.longest = reply, 0

    async def complete(self, request):
        talk = request.conversation
        text = talk.system + repr(talk.tools) + repr(talk.turns)
        self.longest = max(self.longest, tokens := len(text) // 3)
        if tokens > self.window:
            raise ModelError("the prompt is too long")
        reply = self.reply(text, "Write brief notes" in talk.turns[-1].text)
        return Reply(**({"text": reply} if isinstance(reply, str) else {"calls": [reply]}), input_tokens=tokens)


async def test_a_200_step_task_finishes_in_an_8k_window_and_the_journal_keeps_it_all():
    def reply(text, wants_notes):
        n = max(map(int, re.findall(r"at (\d+)", text)), default=0)
        return f"I am at {n}." if wants_notes else call("step", n=n) if n < 200 else answer(n=n)

    model, step = Windowed(reply), tool(lambda n: f"now at {n + 1} " + "padding " * 40, name="step", effect="read")
    team = solo(tools=[step], limits={"model_calls": 250}, team={"models": {"default": model}})
    result = await team.run("job")
    assert (result.output, result.usage.tool_calls) == ({"n": 200}, 200)
    assert 201 < result.usage.model_calls < 220
    assert sum(record.kind == "call" for record in await team.records(result.run_id)) == 200


async def test_a_chat_goes_on_across_runs_in_order_and_within_its_session():
    async def echo(talk):
        await asyncio.sleep(0.01)
        return " ".join(turn.text for turn in talk.turns[::2])

    model = type(
        "Echo", (), {"name": "echo", "complete": lambda self, request: ScriptedModel(echo).complete(request)}
    )()
    async with Team([Agent("clerk", model=model)]) as team:
        turns = await asyncio.gather(*(team.chat("clerk", word, session="s") for word in "abc"))
        assert [turn.output for turn in turns] == ["a", "a b", "a b c"]
        assert (
            (await team.chat("clerk", "x", session="t")).output
            == (await team.chat("clerk", "x", session="s", user="u")).output
            == "x"
        )


async def test_a_long_chat_is_summarised_and_keeps_its_start():
    model = Windowed(
        lambda text, wants_notes: (
            ("The name is Ada." if "Ada" in text else "Lost.") if wants_notes else str("Ada" in text)
        )
    )
    async with Team([Agent("clerk", model=model)]) as team:
        turns = [await team.chat("clerk", "I am Ada." if n == 0 else "chatter " * 300, session="s") for n in range(30)]
    assert {turn.output for turn in turns} == {"True"}
    assert 30 < sum(turn.usage.model_calls for turn in turns) < 40


def test_chat_on_the_command_line(write, server):
    write({"team.yaml": HOSTED + "agents: {clerk: {instructions: Chat.}}"})
    server.script = lambda request: completion(f"{len(request['messages'])} messages")
    assert cli("chat", "--session", "s", input="Hello\n\nAgain\n").stdout == "2 messages\n4 messages\n"
    assert cli("chat", "clerk", "--session", "s", input="More\n").stdout == "6 messages\n"
