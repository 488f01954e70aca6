"""A cache can save work, and can never change what counts as verified."""

import asyncio

import pytest
from support import solo

from catherd import TeamError, tool
from catherd.testing import ScriptedModel, answer, call


async def calls(team, *args, **options):
    result = await team.run("job", *args, **options)
    assert result.basis == "verified"
    return result.usage.model_calls


async def test_an_exact_hit_serves_only_the_same_input_user_and_session():
    async with solo(answer(n=1), cache=True) as team:
        assert [await calls(team, {"a": 1, "b": 2}), await calls(team, {"b": 2.0, "a": 1})] == [1, 0]
        assert await calls(team, {"a": 2, "b": 2}) == 1
        assert [await calls(team, {"a": 1, "b": 2}, **who) for who in ({"user": "other"}, {"session": "s"})] == [1, 1]
    assert await calls(solo(answer(n=1), cache=True), {"a": 1, "b": 2}) == 0  # it outlasts the process


async def test_nothing_is_cached_unasked_or_after_a_failure():
    team = solo(answer())
    assert [await calls(team), await calls(team)] == [1, 1]
    team = solo(answer(), cache=True, checks=["false"], limits={"repairs": 0}, recovery={"default": {}})
    assert [(await team.run("job")).usage.model_calls for _ in range(2)] == [1, 1]


async def test_an_entry_expires_and_the_least_recently_used_gives_way(monkeypatch):
    async with solo(answer(), cache={"ttl": "100ms"}) as team:
        await calls(team)
        await asyncio.sleep(0.15)
        assert await calls(team) == 1
    monkeypatch.setattr("catherd.store.cache.MAX_ENTRIES", 2)
    async with solo(answer(), cache=True) as team:
        assert [await calls(team, {"n": n}) for n in (1, 2, 1, 3, 1, 2)] == [1, 1, 0, 1, 0, 1]


async def test_identical_requests_at_once_make_one_call():
    async with solo(answer(), cache=True) as team:
        assert sum(await asyncio.gather(*(calls(team) for _ in range(30)))) == 1


async def test_a_change_of_contract_model_or_source_is_a_miss(write):
    def made(name="m", **changes):
        model = ScriptedModel(call("read_file", path="a.md"), answer())
        model.name, settings = name, {"cache": True, "must_call": ["read_file"], **changes}
        return solo(tools=["read_file"], sources={"kb": "a.md"}, team={"models": {"default": model}}, **settings)

    write({"a.md": "one"})
    assert [await calls(each) for each in (made(), made(), made("other"), made(version="1.1"))] == [2, 0, 2, 2]
    write({"a.md": "two"})
    assert await calls(made()) == 2


async def test_a_hit_is_checked_again():
    rule = {"holds": True}
    team = solo(answer(), cache=True, checks=[lambda output: rule["holds"]])
    await calls(team)
    rule["holds"] = False
    assert (await team.run("job")).error.code == "check_failed"


@pytest.mark.parametrize(
    ("settings", "fault"),
    [({}, "check"), ({"checks": ["true"], "tools": [tool(lambda: None, name="pay")]}, "effect")],
)
def test_a_semantic_cache_needs_checks_and_no_effects(settings, fault):
    with pytest.raises(TeamError, match=fault):
        solo(answer(), cache="semantic", **settings)


@pytest.mark.real_model
async def test_a_semantic_hit_is_only_a_candidate():
    def city(talk):
        return answer(city="Lyon" if "Lyon" in talk.turns[0].text else "Paris")

    async with solo(
        city, cache={"match": "semantic", "similarity": 0.7}, checks=["input.q.contains(output.city)"]
    ) as team:
        questions = [
            "What are the opening hours of the Paris shop?",
            "When is the shop in Paris open?",  # the same in other words
            "What are the opening hours of the Lyon shop?",  # alike, and the check refuses the old answer
            "What are the opening hours of the Paris shop 2?",  # a number must match
            "When is the shop in Paris not open?",  # and so must a negation
            "Can I pay by card in Paris?",
        ]
        assert [await calls(team, {"q": q}) for q in questions] == [1, 0, 1, 1, 1, 1]
        assert await calls(team, {"q": questions[1]}, user="other") == 1
