"""The docs' links lead somewhere, and their lists are whole."""

import re

import pytest

from nbxtune.model.verdicts import Tag
from tests.support import PAGES, REPOSITORY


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
