"""The manual names only what exists."""

import json
import re
from pathlib import Path

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_each_command_has_the_flags_that_it_is_shown_with():
    known = json.loads(read(Path(__file__).with_name("promises.json")))["commands"]
    manual = "\n".join(map(read, PAGES)).replace("\\\n", " ")
    shown = re.findall(r"(?m)(?:^ *|`)aptbench ((?:items )?\w+)([^`#\n]*)", manual)
    assert {command for command, _ in shown} == set(known)
    for command, rest in shown:
        ours = rest.partition("--convert '")[0]  # a converter's flags follow
        assert set(re.findall(r"--[\w-]+", ours)) <= set(known[command].split()), command
