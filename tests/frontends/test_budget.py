"""A template that never ends is refused, and the message names the limit."""

import pytest

from graphs import ERF_MASK
from npuseal.errors import InputError
from npuseal.frontends.yaml.load import load_graph
from npuseal.project import Project

TIME, MEMORY = "the limit of 3 seconds", "the limit of 256 MiB"
NESTED = "{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% for c in r %}" + "{% endfor %}" * 3
FORKING = "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(50) }}"
DOUBLING = "{% set n = namespace(s='ab') %}{% for _ in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        (NESTED, TIME),
        (FORKING, TIME),
        ("{% set x = 9 ** (9 ** 9) %}", f"{TIME}|{MEMORY}"),
        (DOUBLING, MEMORY),
        ("{% set x = 'a' * 10 ** 9 %}", MEMORY),
        ("values: [{{ '1, ' * 900000 }}]", r"the limit of [\d,]+ values"),
    ],
    ids=["nested", "forking", "power", "doubling", "repeated", "values"],
)
def test_a_template_that_asks_too_much_is_refused(project, template, limit):
    project.write("graphs/g/graph.yaml.j2", f"{template}\n{ERF_MASK}")
    with pytest.raises(InputError, match=rf"graphs/g/graph\.yaml\.j2.*({limit})"):
        load_graph(Project(project.root), "g")


def test_a_graphs_folder_needs_a_name_that_c_can_use(project):
    project.write("graphs/model.v2/graph.yaml.j2", ERF_MASK)
    for name in ("model.v2", "all"):
        assert "found 'model.v2'" in project.scons(f"graph={name}", status=2).stderr
