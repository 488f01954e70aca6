"""The docs' examples run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support import HOSTED, ROOT, Witness, cli, cli_json, completion

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# The examples of other pages are fragments.
RUNNABLE = ["python.md", "testing.md", "effects.md", "teams.md", "contracts.md", "models.md", "coming-from.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", RUNNABLE)
def test_python_examples_run(name):
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(blocks(ROOT / "docs" / name, "python"))],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_yaml_examples_parse_and_links_lead_somewhere(page):
    assert all(YAML(typ="safe").load(block) for block in blocks(page, "yaml"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_promises_name_tests_that_exist():
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs" / "promises.md").read_text())
    assert named
    assert [name for name in named if f"def {name}(" not in source] == []


def test_the_readme_shows_the_team_that_init_writes():
    assert blocks(ROOT / "README.md", "yaml")[0] in (ROOT / "src/catherd/cli/starter/team.yaml").read_text()


def test_the_tutorial(write, server):
    def script(request):
        if request["messages"][-1]["role"] == "tool":
            return completion(final_answer={})
        if "open_valve" in str(request["tools"]):
            return completion(open_valve={"bed": "south", "litres": 33})
        return completion(aggregate={"source": "beds", "group_by": "bed", "measure": "sum(litres_short)"})

    files = {"beds.csv": "csv", "tools.py": "python", "team.yaml": "yaml"}
    write({name: blocks(ROOT / "docs" / "tutorial.md", language)[0] for name, language in files.items()})
    write({"team.yaml": HOSTED + Path("team.yaml").read_text()})
    server.script = script
    assert cli("check").returncode == 0
    waiting = cli_json("run", "rounds", status=3)
    assert cli_json("approve", waiting["reviews"][0]["id"])["output"] == {"bed": "south", "litres": 33}
    assert cli_json("replay", waiting["run_id"])["status"] == "succeeded"
    assert Witness("valve.log").lines == ["south 33"]
