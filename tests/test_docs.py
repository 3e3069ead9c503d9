"""The manual's examples work as written."""

import re

import pytest

from graphs import graph_from
from projects import REPOSITORY, Folder

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.MULTILINE | re.DOTALL)


def test_the_readmes_commands_work_and_print_what_it_shows(tmp_path):
    checkout = Folder.checkout(tmp_path / "npuseal")
    commands = "".join(blocks("README.md", "sh")).replace("./run pytest\n", "")
    printed = checkout.run("sh", "-e", "-c", commands).stdout
    for line in "".join(blocks("README.md", "text")).splitlines():
        assert line.partition("…")[0] in printed


def test_the_example_graph_is_erf_mask():
    assert graph_from(blocks("docs/graphs.md", "yaml")[0]) == graph_from()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
