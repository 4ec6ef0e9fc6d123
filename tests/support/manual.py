"""The manual's pages, and their fenced blocks."""

import re

from tests.support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def blocks(page, language):
    return [text for given, text in FENCED.findall(page.read_text()) if given == language]


def commands(page):
    """The README's other lines install and test, and CI itself runs those."""
    lines = "".join(blocks(page, "sh")).splitlines()
    return [line for line in lines if not line.startswith("python3 -m venv")]
