"""The docs' examples run, and their links lead somewhere."""

import re
import subprocess
import sys

import pytest
from ruamel.yaml import YAML
from support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# The README's example runs on the default model, and the examples of other pages are fragments.
RUNNABLE = ["python.md", "testing.md", "effects.md", "teams.md", "contracts.md", "models.md"]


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
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
