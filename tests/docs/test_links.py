"""Links between pages lead somewhere."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, prose


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(page, link):
    path, _, anchor = link.partition("#")
    target = (ROOT / page).parent / path if path else ROOT / page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_every_link_has_its_file_and_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))

    assert [link for link in links if is_broken(page, link)] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"({page})" not in prose("README.md")] == ["README.md"]
