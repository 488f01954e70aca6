"""One stream of events for a whole run, and steps that start on a list while it is being written."""

import asyncio
import json

import pytest
from providers import Say, final, sse, streamed
from support import HOSTED, cli, completion

from catherd import Agent, Contract, Step, Team, TeamError, Workflow, tool
from catherd.stream import Finished, Rejected, TaskEnded, TaskStarted, Text, Verified

LIST = {"type": "object", "properties": {"items": {"type": "array", "items": {"type": "integer"}}}}


@pytest.mark.parametrize("wire", ["chat", "responses", "anthropic", "ollama"])
async def test_text_comes_from_every_task_and_is_provisional_until_it_is_verified(provider, wire):
    provider.script = [Say("Let me see.", final(n=0).calls), final(n=1)]
    flow = Workflow("flow", steps={"a": Step("job"), "b": Step("job", input="${{ steps.a.output }}")})
    job = Contract("job", objective="Work.", checks=["output.n == 1"])
    team = Team([Agent("clerk", handles=["job"])], [job], [flow], models={"default": provider.settings(wire)})
    events = [event async for event in team.stream("flow")]
    texts = [event for event in events if isinstance(event, Text)]
    assert all(text.provisional for text in texts)
    assert "".join(text.text for text in texts if text.part == "text") == "Let me see."
    assert json.loads("".join(text.text for text in texts if text.task == "flow/b")) == {"n": 1}
    kinds = [type(e) for e in events if e.task == "flow/a" and isinstance(e, Text | Rejected | Verified | TaskEnded)]
    changes = [kind for at, kind in enumerate(kinds) if kinds[at - 1] is not kind]
    assert changes == [Text, Rejected, Text, Verified, TaskEnded]
    assert isinstance(events[-1], Finished) and events[-1].result.output == {"n": 1}

    kept = [event for event in events if event.position]
    again = [event async for event in team.follow(events[-1].result.run_id, after=kept[2].position)]
    assert again[:-1] == kept[3:]


async def test_a_reply_is_not_streamed_when_nobody_listens(provider):
    provider.script = [final()]
    team = Agent("clerk").team(Contract("job", objective="Work."), models={"default": provider.settings()})
    await team.run("job")
    assert "stream" not in provider.requests[0]


def test_the_command_line_keeps_provisional_text_off_standard_output(write, server):
    write({"team.yaml": HOSTED + "agents: {clerk: {handles: [job]}}\ncontracts: {job: {objective: Work.}}"})
    piece = {"choices": [{"delta": {"content": 'Well\x1b[2J: ```{"n": 1}```'}, "finish_reason": "stop"}]}
    server.script = [(200, b"".join(sse(piece)), {"content-type": "text/event-stream"})]
    done = cli("run", "job", "--stream")
    assert "(provisional) text: Well\\u001b" in done.stderr and "Well" not in done.stdout
    server.script = [completion(final_answer={"n": 1})]
    lines = [json.loads(line) for line in cli("run", "job", "--stream", "--json").stdout.splitlines()]
    assert (lines[0]["type"], lines[-1]["result"]["output"]) == ("task_started", {"n": 1})


def listing(*parts):
    """A streamed answer. A part is a piece of its arguments, or something to wait for."""

    def piece(text):
        call = {"index": 0, "id": "c", "function": {"name": "final_answer", "arguments": text}}
        return sse({"choices": [{"delta": {"tool_calls": [call]}}]})[0]

    end = sse({"choices": [{"delta": {}, "finish_reason": "stop"}]}, "[DONE]")
    return streamed([*(piece(part) if isinstance(part, str) else part for part in parts), *end])


def pipeline(provider, body, tools=(), **upstream):
    steps = {
        "list": Step("list"),
        "each": Step("each", for_each="steps.list.output.items", input={"n": "${{ item }}"}, stream=True),
    }
    agents = [
        Agent("lister", handles=["list"]),
        Agent("worker", run=body, effect="read", handles=["each"], tools=tools),
    ]
    contracts = [Contract("list", objective="List.", output=LIST, **upstream), Contract("each")]
    return Team(agents, contracts, [Workflow("flow", steps=steps)], models={"default": provider.settings()})


@pytest.mark.parametrize(
    ("repaired", "output", "worked"),
    [([1, 2], [10, 20], [1, 9, 2]), ([1, 9], None, [1, 9])],
    ids=["repaired", "failed"],
)
async def test_a_step_starts_on_early_items_and_only_those_of_the_verified_list_count(
    provider, repaired, output, worked
):
    seen, both = [], asyncio.Event()

    async def body(task):
        seen.append(task.input["n"])
        if len(seen) == 2:
            both.set()
        return {"n": task.input["n"] * 10}

    # The list cannot end until work on its first items has begun.
    provider.script = [listing('{"items": [1, 9,', ' "x",', both.wait(), " 2.5]}"), final(items=repaired)]
    team = pipeline(provider, body, checks=["!(9 in output.items)"])
    events = [event async for event in team.stream("flow")]
    result = events[-1].result
    assert (result.output and [each["n"] for each in result.output], seen) == (output, worked)
    assert all(e.tentative for e in events if isinstance(e, TaskStarted) and e.input in ({"n": 1}, {"n": 9}))


def test_a_step_with_effects_cannot_start_early(provider):
    with pytest.raises(TeamError, match="effect"):
        pipeline(provider, lambda task: {}, [tool(lambda: None, name="pay")])
