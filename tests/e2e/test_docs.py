"""The manual against the product."""

import re
import shlex

import pytest
from helpers import ROOT
from typer.main import get_command

from nexa_ds.cli import build_app
from nexa_ds.config import load_config

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = [line for page in PAGES for line in page.read_text().splitlines() if line.startswith("nexa ")]


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_and_settings_exist(line):
    command, words = get_command(build_app()), shlex.split(line, comments=True)[1:]
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    given = command.make_context("nexa", words).params
    assert given
    load_config("mini", given.get("overrides") or ())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)$", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_example_task_is_quoted_whole():
    assert (ROOT / "examples/reverse_task.py").read_text() in (ROOT / "docs/tasks.md").read_text()
