"""The docs' examples work, and their links lead somewhere."""

import re
import shlex
import sys

import pytest

from nbxtune.core.verdicts import Tag
from tests.conftest import HAS_GPU
from tests.support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def test_the_way_from_a_kernel_to_a_served_winner(project):
    page = (REPOSITORY / "docs" / "your-kernel.md").read_text()
    environment = {"TRITON_INTERPRET": "0" if HAS_GPU else "1"}
    for name, text in re.findall(r"<!-- (?:file: (\S+)|run) -->\n```\w+\n(.*?)```", page, re.DOTALL):
        if name:
            project.write(name, text)
        for line in () if name else text.splitlines():
            words = [sys.executable if word == "python" else word for word in shlex.split(line)]
            ran = project.run(*words[1:], env=environment)
    assert "1 hit, 0 misses" in ran.lines("SUMMARY")[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]+))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_tag_is_documented():
    page = (REPOSITORY / "docs" / "rules.md").read_text()
    assert set(re.findall(r"\[AUTOTUNE_\w+\]", page)) == {tag.label for tag in Tag}
