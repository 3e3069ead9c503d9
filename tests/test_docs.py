"""The manual's examples work as written."""

import re
import runpy
import sys

import pytest

from graphs import UNPINNED, graph_from
from npuseal.project import Project
from projects import REPOSITORY, Folder
from tflite_files import small_classifier

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.MULTILINE | re.DOTALL)


def test_the_readmes_commands_work_and_print_what_it_shows(tmp_path):
    checkout = Folder.checkout(tmp_path / "npuseal")
    checkout.write("model.tflite", small_classifier())
    commands = "".join(blocks("README.md", "sh")).replace("./run pytest\n", "")
    printed = checkout.run("sh", "-e", "-c", commands).stdout
    for line in "".join(blocks("README.md", "text")).splitlines():
        assert line.partition("…")[0] in printed


@pytest.mark.slow
def test_the_walk_through_adds_an_operation_with_one_file(tmp_path):
    checkout, page = Folder.checkout(tmp_path / "npuseal"), "docs/adding-an-operation.md"
    checkout.write("site_scons/npuseal/graph/ops/mish.py", blocks(page, "python")[0])
    checkout.write("graphs/mish/graph.yaml.j2", blocks(page, "yaml")[0])
    assert "Sealed dist/mish-sim.tar" in checkout.scons("graph=mish").stdout


def test_the_example_graph_is_erf_mask():
    assert graph_from(blocks("docs/graphs.md", "yaml")[0]) == graph_from(UNPINNED)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_generated_pages_are_current():
    pages = runpy.run_path(REPOSITORY / "docs/generate.py")["PAGES"]
    for name, generate in pages.items():
        assert (REPOSITORY / "docs" / name).read_text() == generate(), "run ./run python docs/generate.py"


def test_the_example_policy_is_valid(project):
    project.write("policy/compile.toml", blocks("docs/policy.md", "toml")[0])
    assert [waiver.rule for waiver in Project(project.root).policy("compile").waivers] == ["symbol-versions"]


@pytest.mark.parametrize("page", ["docs/applications.md", "docs/python.md"])
def test_the_python_example_prints_what_it_shows(built, page):
    (code,) = blocks(page, "python")
    assert built.run(sys.executable, "-c", code).stdout == code.rpartition("# ")[2]
