"""Tools see the granted sources, and nothing else."""

import pytest
from support import heard, solo

from catherd import Agent, Contract, Team, UsageError
from catherd.testing import ScriptedModel, answer, call


@pytest.fixture(autouse=True)
def files(write):
    folder = write(
        {
            "kb/cards.md": "# Cards\n\nNew cards arrive within five days.\n",
            "kb/退款.md": "退款将在三个工作日内到账。\n\n如需修改地址，请联系客服。\n",
            "kb/.env": "SECRET=1",
            "private/plans.md": "SECRET plans",
            ".env": "SECRET=1",
        }
    )
    (folder / "kb/link.md").symlink_to(folder / "private/plans.md")
    (folder / "kb/folder").symlink_to(folder / "private")


async def use(tool, source="kb/**", **args):
    team = solo(call(tool, **args), answer(), tools=[tool], sources={"kb": source})
    await team.run("job")
    return heard(team)


@pytest.mark.parametrize("path", ["kb/cards.md", "./kb/cards.md", "kb\\cards.md"])
async def test_a_granted_file_is_read(path):
    assert "five days" in await use("read_file", path=path)


@pytest.mark.parametrize(
    "path",
    [
        "private/plans.md",
        "kb/../private/plans.md",
        "kb/link.md",
        "kb/folder/plans.md",
        "kb/*.md",
        ".env",
        "kb/.env",
        "{here}/.env",
    ],
)
async def test_no_path_reaches_anything_else(path, tmp_path):
    told = await use("read_file", path=path.format(here=tmp_path))
    assert told.startswith("Failed: unknown file")
    assert "SECRET" not in told


@pytest.mark.parametrize("path", [".env", "kb/.env", ".catherd/store.db", ".catherd/store.db-wal"])
async def test_not_even_the_widest_grant_covers_secrets_or_the_store(path):
    assert (await use("read_file", ["**", "*/*"], path=path)).startswith("Failed: unknown file")


@pytest.mark.parametrize(
    ("query", "found"), [("when does my card arrives?", "five days"), ("退款多久到账", "三个工作日"), ("地址", "客服")]
)
async def test_search_finds_words_in_english_and_chinese(query, found):
    assert found in await use("search", query=query, limit=1)


@pytest.mark.parametrize("query", ["SECRET plans", "", '" OR * NEAR(', "--"])
async def test_search_finds_nothing_outside_and_takes_any_text(query):
    assert await use("search", query=query) == "[]"


async def test_a_contract_can_narrow_its_agents_sources():
    model = ScriptedModel(
        [call("read_file", path="private/plans.md"), call("search", query="plans", source="private")], answer()
    )
    agent = Agent("a", model=model, handles=["job"], tools=["read_file", "search"], sources=["kb", "private"])
    await Team(
        [agent], [Contract("job", objective="Work.", sources=["kb"])], sources={"kb": "kb", "private": "private"}
    ).run("job")
    assert [turn.ok for turn in model.requests[-1].turns[-2:]] == [False, False]
    assert "private" not in model.requests[0].system


async def test_a_run_can_bring_its_own_files(tmp_path_factory):
    (own := tmp_path_factory.mktemp("upload") / "mine.md").write_text("My own words.")
    team = solo(call("read_file", path="kb/mine.md"), answer(), tools=["read_file"], sources={"kb": "kb/*.md"})
    first = await team.run("job", sources={"kb": own})
    assert heard(team) == "My own words."
    own.write_text("Other words.")
    second = await team.run("job", sources={"kb": own})
    assert heard(team) == "Other words."
    assert first.report.sources["kb"]["hash"] != second.report.sources["kb"]["hash"]
    for swap, cause in (
        ({"kb": "nothing.md"}, "no file"),
        ({"kbb": own}, "did you mean 'kb'"),
        ({"kb": ".env"}, "no file"),
        ({"kb": ".*"}, "no file"),
        ({"kb": ".catherd/*"}, "no file"),
        ({"kb": [own, "typo.md"]}, "no file"),
    ):
        with pytest.raises(UsageError, match=cause):
            await team.run("job", sources=swap)
