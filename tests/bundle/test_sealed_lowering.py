"""A bundle is judged by what it sealed, and not by what today's code would make of its graph."""

import json
import shutil

import pytest

from bundles import DEFAULTS, resealed, verified
from npuseal.backend.equivalence import check_plan
from npuseal.backend.kernels import kernel_named
from npuseal.backend.table import TableFacts
from npuseal.bundle import archive
from npuseal.bundle.seal import checksums, open_bundle
from npuseal.devices.device import Task
from npuseal.errors import RefusedError
from npuseal.sandbox import Limits
from npuseal.schema import canonical
from projects import Folder
from stored import GRAPHS, RELEASES, unpacked

RELU_AS_CLIP = """
@lowering.register
def _relu(_: activations.Relu, plan: PlanBuilder, outputs: list[Tensor], x: Tensor) -> None:
    plan.add(kernels.kernel_named("Clip"), [x], outputs, min=0, max=1e30)


def _add_reshape("""
THIRD_LAYOUT = """
FIELDS = LAYOUTS[2].tensor_fields
LAYOUTS[3] = replace(LAYOUTS[2], tensor_fields=(*FIELDS[:9], "size 6", *FIELDS[9:], "added"))
NEWEST_LAYOUT ="""
LATER_RELEASE = [
    ("backend/lowerings.py", "\ndef _add_reshape(", RELU_AS_CLIP),
    ("graph/storage.py", "WEIGHT_ALIGNMENT = 16", "WEIGHT_ALIGNMENT = 64"),
    ("graph/model.py", "MAX_RANK = 6", "MAX_RANK = 7"),
    ("backend/table.py", "\nNEWEST_LAYOUT =", THIRD_LAYOUT),
    ("backend/native/src/table.h", "shape[6]", "shape[7]"),
    ("backend/native/src/table.h", "quantisation, position;", "quantisation, position, added;"),
    ("backend/lookup.py", "MAX_ROWS = 4096", "MAX_ROWS = 4"),
    ("bundle/provenance.py", '"specVersion": "1.6"', '"specVersion": "1.7", "properties": []'),
]


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    """The package, with another lowering, alignment, rank limit, table layout, limit for CPU tables and SBOM."""
    checkout = Folder.checkout(tmp_path_factory.mktemp("later") / "npuseal")
    for name, old, new in LATER_RELEASE:
        checkout.edit(f"site_scons/npuseal/{name}", old, new)
    return checkout.env


def all_that_is_said(project):
    windows, table, older = (f"dist/{name}-sim.tar" for name in ("windows", "table", "table-1"))
    commands = [
        ["verify", windows, "--json"],
        ["diff", older, table],
        ["diff", windows, "dist/matrices-sim.tar"],
        ["report", windows, "-o", "page.html"],
        ["audit", "root"],
        ["rollback", "table", "--image", "root"],
        ["publish", *(f"dist/{name}-sim.tar" for name in GRAPHS), "--image", "root"],
    ]
    said = [project.npuseal(*command).stdout for command in commands] + [(project / "page.html").read_text()]
    ran = json.loads(project.npuseal("run", table, "bench", "--frames", "5", "--json").stdout)
    return [*said, ran["comparison"], sorted(ran["measurements"])]


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_no_such_change_affects_a_stored_bundle(later, release, tmp_path):
    today = unpacked(release, tmp_path / "today")
    changed = Folder(shutil.copytree(today.root, tmp_path / "later", symlinks=True), later)
    said = all_that_is_said(today)
    assert "cpu_us" in said[-1]
    assert all_that_is_said(changed) == said


@pytest.mark.slow
def test_the_changes_do_affect_a_new_bundle(later, tmp_path):
    project = unpacked(RELEASES[-1], tmp_path)
    stored = {name: open_bundle(project.bundle(name).read_bytes(), name) for name in ("windows", "table")}
    project.scons("graph=windows,table", "-j2", env=later)
    new = {name: open_bundle(project.bundle(name).read_bytes(), name) for name in stored}
    assert (stored["table"].tables.has_cpu_table, new["table"].tables) == (
        True,
        TableFacts(layout=3, has_cpu_table=False),
    )
    assert [{"Relu", "Clip"} & {step.kernel for step in each["windows"].plan.steps} for each in (stored, new)] == [
        {"Relu"},
        {"Clip"},
    ]
    assert len(new["table"].member("constants.bin")) > len(stored["table"].member("constants.bin"))
    assert b'"1.7"' in bytes(new["table"].member("sbom.json"))
    assert (
        "layout 3, which this npuseal does not know"
        in project.npuseal("verify", project.bundle("table"), status=1).stderr
    )


def test_the_plans_of_format_1_compute_their_graphs(tmp_path):
    project = unpacked("1", tmp_path)
    bundles = [open_bundle(project.bundle(name).read_bytes(), name) for name in GRAPHS[:5]]
    assert [node.name for node in bundles[0].graph.nodes[:3]] == ["layer", "layer#2", "layer#3"]
    for bundle in bundles:
        check_plan(bundle.plan, bundle.graph, bundle.source)
    project.run("tar", "-xf", project.bundle("matrices"))
    project.npuseal("policy", "bin/compile")


@pytest.fixture(scope="module")
def data(built):
    return built.bundle().read_bytes()


def as_tanh(text):
    return text.replace(b'"Erf"', b'"Tanh"')


@pytest.mark.parametrize(
    ("files", "claims", "message"),
    [
        ({"plan.json": as_tanh}, {}, "plan.json does not compute the graph erf_mask: Erf 'y'"),
        ({"graph.json": as_tanh}, {}, "plan.json does not compute the graph erf_mask: Tanh 'y'"),
        ({"plan.json": as_tanh, "graph.json": as_tanh}, {}, "bin/compile does not pass(.|\n)*expected 1 Tanh"),
        ({"plan.json": lambda text: text.replace(b'"inputs":[0]', b'"inputs":[7]')}, {}, "the plan does not have"),
        ({"plan.bin": b"more"}, {}, "expected 4 bytes of constants, found 0"),
        ({"plan.json": None}, {}, "missing.*plan.json"),
        ({}, {"tables": TableFacts(layout=1, has_cpu_table=True)}, "expected a graph table of layout 1"),
        ({}, {"tables": TableFacts(layout=2, has_cpu_table=False)}, "cpu-table"),
    ],
)
def test_binary_plan_and_graph_must_agree(data, files, claims, message):
    with pytest.raises(RefusedError, match=message):
        verified(resealed(data, files, **claims))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda manifest: {"roles": manifest.roles | {"bin/compile": "runner"}},
            "bin/compile cannot have the role runner",
        ),
        (lambda manifest: {"roles": {}}, "a role for each file"),
        (lambda manifest: {"format": 1}, "neither before"),
    ],
)
def test_a_role_grants_nothing(data, change, message):
    bundle = open_bundle(data, "b.tar")
    encoded = canonical(bundle.manifest.model_copy(update=change(bundle.manifest)))
    members = {**bundle.members, "manifest.json": encoded, "SHA256SUMS": checksums(bundle.manifest, encoded)}
    with pytest.raises(RefusedError, match=message):
        verified(b"".join(archive.pack(members)))


def test_a_program_stops_at_a_row_that_is_for_another_kernel(built, context):
    """Policy counts constructors and reads the table. This is what ties each constructor to its own row."""
    sim, source = DEFAULTS.target("sim"), (built / "build/sim/erf_mask/src/compile.cc").read_bytes()
    parts = ["compile", "process", "vx", kernel_named("Tanh")]
    program = context.programs(sim).link(source.replace(b"add_Erf", b"add_Tanh"), b"", parts, ["-pie"]).binary
    outcome = context.device(sim).execute(Task({"compile": program}, ["compile", "--a1"], Limits(), fetch=True))
    assert (outcome.status, outcome.files) == (128 + 5, {})
