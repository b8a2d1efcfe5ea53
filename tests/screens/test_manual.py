import re

from harness import ROOT
from tmon.rules.job.judge import BUILT_IN_RULES
from tmon.rules.watch_syntax import QUANTITIES
from tmon_tui import app  # noqa: F401 (so that every page has been defined)
from tmon_tui.cli.parser import build_parser
from tmon_tui.screens.page import Page


def first_cells(page, heading="# "):
    """What is in backticks in the first column of the page's tables, from a heading on."""
    rows = re.findall(
        r"^\| ([^|]*)\|", (ROOT / "docs" / page).read_text().partition(heading)[2], re.MULTILINE
    )
    return {word for row in rows for word in re.findall("`([^`]+)`", row)}


def pages(kind=Page):
    return [kind, *(each for child in kind.__subclasses__() for each in pages(child))]


def test_the_documented_keys_are_the_ones_that_the_screens_have():
    shown = {
        word
        for page in pages()
        for key in vars(page).get("BINDINGS", ())
        if key.tooltip
        for word in key.key_display.split()
    }
    assert first_cells("screens.md", "## Keys") == shown


def test_the_documented_rules_and_quantities_are_the_ones_that_the_code_has():
    assert first_cells("rules.md") == {*BUILT_IN_RULES, *QUANTITIES}


def test_every_option_is_documented():
    commands = build_parser()._subparsers._group_actions[0].choices
    options = {
        name for parser in commands.values() for action in parser._actions for name in action.option_strings
    }
    text = (ROOT / "docs" / "commands.md").read_text()
    assert {
        name
        for name in {*options, *(f"tmon {name}" for name in commands)} - {"-h", "--help"}
        if name not in text
    } == set()


def test_every_link_in_the_manual_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target.replace("%5B", "[").replace("%5D", "]")).exists(), (page, target)
