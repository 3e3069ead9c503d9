"""The manual's examples work as written."""

import re
import runpy
import sys

import pytest

from graphs import UNPINNED, graph_from
from npuseal.project import Project
from projects import REPOSITORY, Folder
from tflite_files import small_classifier

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")), *sorted(REPOSITORY.glob("examples/*/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", pytest.param("docs/tutorial.md", marks=pytest.mark.slow)])
def test_the_commands_work_and_print_what_is_shown(tmp_path, page):
    checkout = Folder.checkout(tmp_path / "npuseal")
    checkout.write("model.tflite", small_classifier())
    commands = "".join(blocks(page, "sh")).replace("./run pytest\n", "")
    printed = checkout.run("sh", "-e", "-c", commands).stdout
    for line in "".join(blocks(page, "text")).splitlines():
        assert line.partition("…")[0] in printed


@pytest.mark.slow
def test_the_walk_through_adds_an_operation_with_one_file(tmp_path):
    checkout, page = Folder.checkout(tmp_path / "npuseal"), "docs/architecture.md"
    checkout.write("site_scons/npuseal/graph/ops/sin.py", blocks(page, "python")[0])
    checkout.write("graphs/sin/graph.yaml.j2", blocks(page, "yaml")[0])
    assert "Sealed dist/sin-sim.tar" in checkout.scons("graph=sin").stdout


def test_the_example_graph_is_erf_mask():
    assert graph_from(blocks("docs/graphs.md", "yaml")[0]) == graph_from(UNPINNED)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        path = page.parent / name if name else page
        assert path.exists()
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in (REPOSITORY / "docs").glob("*.md") if page.name not in PAGES[0].read_text()] == []


def test_the_readme_groups_the_commands_as_the_help_does(project):
    tasks = re.findall(r"(?m)^\| ([\w ]+) \| (`.*`) \|", PAGES[0].read_text().partition("|---")[2])
    sections = re.findall(r"(?m)^(\w.*):\n((?:  \w.*\n)+)", project.npuseal("--help").stdout)
    assert [(task, re.findall(r"\w+", names)) for task, names in tasks] == [
        (task, re.findall(r"(?m)^  (\w+)", lines)) for task, lines in sections
    ]


def test_the_example_sconstruct_builds_what_it_says(project):
    project.write("model.tflite", small_classifier())
    project.write("SConstruct", blocks("docs/building.md", "python")[0])
    assert project.scons().stdout.count("Sealed dist/") == 3
    assert project.digest("keywords", "imx8mp") in (project / "dist/keywords.html").read_text()


def test_the_generated_pages_are_current():
    pages = runpy.run_path(REPOSITORY / "docs/generate.py")["PAGES"]
    for name, generate in pages.items():
        assert (REPOSITORY / "docs" / name).read_text() == generate(), "run ./run python docs/generate.py"


def test_the_example_policy_is_valid(project):
    project.write("policy/compile.toml", blocks("docs/policy.md", "toml")[0])
    assert [waiver.rule for waiver in Project(project.root).policy("compile").waivers] == ["symbol-versions"]


def test_the_python_example_prints_what_it_shows(built):
    code = blocks("docs/applications.md", "python")[0]
    assert built.run(sys.executable, "-c", code).stdout == code.rpartition("# ")[2]
