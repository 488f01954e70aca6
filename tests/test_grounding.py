import pytest
from pydantic import BaseModel
from support import completion, heard, solo

from catherd import Agent, Contract, tool
from catherd.testing import ScriptedModel, answer, call


@tool(effect="read")
def find(word: str) -> dict:
    return {"ids": ["a", "b"], "total": 7, "text": "Cards arrive in\nfive days. Ask us after that."}


@tool(effect="read")
def fetch(item: str = "z", owner: str = "") -> str:
    return f"{owner}:{item}"


class Fact(BaseModel):
    id: str
    quote: str | None = None


class Facts(BaseModel):
    total: int
    facts: list[Fact]


RULES = {
    "output.total": {"copy": "results.find.total"},
    "output.facts[].id": {"one_of": "results.find.ids"},
    "output.facts[].quote": {"quote": "results.find.text"},
    "fetch.item": {"one_of": "results.find.ids"},
    "fetch.owner": {"copy": "input.owner"},
}


def grounded(*script, **more):
    return solo(*script, tools=[find, fetch], output=Facts, grounding=RULES, **more)


async def test_a_copied_field_comes_from_the_evidence_whatever_the_model_says():
    team = grounded(call("find", word="x"), answer(total=99, facts=[{"id": "a", "quote": "arrive in five days"}]))
    assert (await team.run("job", {"owner": "me"})).output.total == 7
    offers = {offer.name: offer.parameters["properties"] for offer in team.model.requests[0].tools}
    assert "total" not in offers["final_answer"]
    assert "owner" not in offers["fetch"]


@pytest.mark.parametrize(
    ("fact", "problem"),
    [
        ({"id": "c"}, "output.facts[1].id is c, which is not in the evidence"),
        ({"id": "a", "quote": "Cards arrive in three days."}, "output.facts[1].quote is not in the text"),
        ({"id": "a", "quote": " "}, "output.facts[1].quote is not in the text"),
    ],
)
async def test_what_is_not_in_the_evidence_fails(fact, problem):
    result = await grounded(call("find", word="x"), answer(facts=[{"id": "b"}, fact])).run("job", {"owner": "me"})
    assert result.error.code == "check_failed"
    assert problem in result.error.message


async def test_an_answer_without_its_evidence_fails():
    assert "evidence for it is missing" in (await grounded(answer(total=7, facts=[])).run("job", {})).error.message


@pytest.mark.parametrize(
    ("args", "told"),
    [({"item": "a"}, "me:a"), ({"item": "q"}, "Refused"), ({}, "Refused"), ({"item": "a", "owner": "you"}, "Refused")],
)
async def test_arguments_are_grounded_too(args, told):
    team = grounded(call("find", word="x"), call("fetch", **args), answer(facts=[]))
    await team.run("job", {"owner": "me"})
    assert heard(team).startswith(told)


def constrained(*script):
    """The moves that a model is offered at each turn, and the settings of a team with that model."""

    class Constrained(ScriptedModel):
        async def complete(self, request):
            offered.append(request.moves())
            return await super().complete(request)

    offered = []
    return offered, {"models": {"default": Constrained(*script)}}


async def test_a_model_that_can_be_constrained_is_offered_only_sensible_moves():
    offered, team = constrained(call("find", word="x"), call("fetch", item="a"), answer(facts=[]))
    await grounded(must_call=["find"], team=team).run("job", {"owner": "me"})
    assert list(offered[0]) == ["find"]
    assert [moves["fetch"]["properties"]["item"]["enum"] for moves in offered[1:]] == [["a", "b"], ["b"]]
    fact = offered[1]["final_answer"]["properties"]["facts"]["items"]["properties"]
    assert fact["id"]["enum"] == ["a", "b"]
    assert fact["quote"]["enum"] == ["Cards arrive in five days.", "Ask us after that.", None]


async def test_with_no_evidence_a_field_can_only_be_null_and_a_spent_quota_is_not_offered():
    offered, team = constrained(call("find", word="x"), answer(id="a"))
    rules = {"output.quote": {"quote": "[]"}}
    await solo(tools=[find], output=Fact, grounding=rules, limits={"calls": {"find": 1}}, team=team).run("job")
    assert ["find" in moves for moves in offered] == [True, False]
    assert offered[1]["final_answer"]["properties"]["quote"]["enum"] == [None]


@pytest.mark.parametrize(("effect", "may_decline"), [("read", [False, True]), ("once", [True, True])])
async def test_a_model_must_look_before_it_declines_but_is_never_forced_into_an_effect(effect, may_decline):
    @tool(effect=effect)
    def act(item: str) -> str:
        return item

    offered, team = constrained(call("act", item="a"), answer())
    await solo(tools=[act], must_call=["act"], team=team).run("job")
    assert ["decline" in moves for moves in offered] == may_decline


async def test_a_tool_that_keeps_failing_is_taken_away():
    @tool(effect="read")
    def broken(item: str) -> str:
        raise ValueError("no such item")

    offered, team = constrained(call("broken", item="a"), call("broken", item="a"), call("find", word="x"), answer())
    await solo(tools=[broken, find], team=team).run("job")
    assert ["broken" in moves for moves in offered[:3]] == [True, True, False]


@pytest.mark.parametrize("reference", ["#/$defs/Line%20Item", "#/$defs/either/anyOf/0"])
async def test_grounding_reaches_through_any_valid_reference(reference):
    line = {"type": "object", "properties": {"id": {"type": "string"}}}
    output = {"properties": {"line": {"$ref": reference}}, "$defs": {"Line Item": line, "either": {"anyOf": [line]}}}
    job = Contract("job", objective="Work.", output=output, grounding={"output.line.id": {"copy": "input.id"}})
    result = await Agent("a", model=ScriptedModel(answer(line={}))).team(job).run("job", {"id": "A1"})
    assert result.output == {"line": {"id": "A1"}}


async def test_a_json_file_that_is_no_table_can_be_quoted(write):
    write({"policy.json": '{"policy": {"most": "ten"}, "version": 1}'})
    job = Contract("job", objective="Work.", grounding={"output.said": {"quote": "sources.policy"}})
    team = Agent("a", model=ScriptedModel(answer(said="ten"))).team(job, sources={"policy": "policy.json"})
    assert (await team.run("job")).basis == "verified"


@pytest.mark.parametrize(
    ("said", "quote"),
    [("The buyer has 65 days to return goods.", "Goods can be returned within 65 days."), ("Nothing alike", None)],
)
async def test_a_guided_models_quote_becomes_the_nearest_sentence_if_any_is_near(server, said, quote):
    server.script = lambda request: completion(f'It is 65.\nfinal_answer({{"quote": "{said}"}})')
    output = {"type": "object", "properties": {"quote": {"type": "string"}, "anything": True}}
    job = Contract("job", objective="How long?", output=output, grounding={"output.quote": {"quote": "input.text"}})
    team = Agent("a").team(job, models={"default": {"provider": "llama-server", "base_url": server.url}})
    result = await team.run("job", {"text": "The warranty lasts 12 months. Goods can be returned within 65 days."})
    assert result.output == (quote and {"quote": quote})


@pytest.mark.parametrize("text", ['[{"a": 1}, {"a"', '{"rows": [{"a": 1}, '])
async def test_a_check_never_passes_on_a_json_table_that_is_cut_short(write, text):
    write({"t.json": text})
    job = Contract("job", checks=["size(sources.t) > 0"])
    result = await Agent("a", run=lambda task: {}, effect="read").team(job, sources={"t": "t.json"}).run("job")
    assert result.error.code == "bad_source"


@pytest.mark.parametrize(("text", "has_tools"), [("No article fits.", False), ("None fits. Ask again.", True)])
async def test_a_guided_model_is_held_to_the_sentences_if_it_has_tools_or_there_is_only_one(server, text, has_tools):
    grammars = []
    server.script = lambda request: grammars.append(request["grammar"]) or completion('decline({"reason": "No."})')
    output = {"type": "object", "properties": {"quote": {"type": "string"}}}
    job = Contract("job", objective="Advise.", output=output, grounding={"output.quote": {"quote": "input.text"}})
    agent = Agent("a", tools=[tool(lambda: 1, name="look", effect="read")] * has_tools)
    await agent.team(job, models={"default": {"provider": "llama-server", "base_url": server.url}}).run(
        "job", {"text": text}
    )
    assert text.partition(".")[0] in grammars[0]
