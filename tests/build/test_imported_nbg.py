"""Users' own vectors, bare contracts, NBGs made elsewhere, and boards of their own."""

import io
import json
import re
import shutil

import numpy as np
import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from bundles import DEFAULTS, flipped, resealed, verified
from graphs import ERF_MASK, UNPINNED, graph_from, npy
from nbg_files import TensorSpec, build_nbg
from npuseal.bundle.seal import open_bundle
from npuseal.bundle.verify import verify
from npuseal.conformance.user_vectors import all_vectors
from npuseal.errors import InputError, RefusedError
from npuseal.execution.vendor import LoggingDevice, compile_task, compile_twice
from npuseal.frontends.contract import contract_text
from npuseal.graph.model import Graph
from npuseal.graph.oracle import Oracle
from npuseal.nbg.contract import check_nbg
from npuseal.policy import Subject, check
from npuseal.policy.elf import parse_elf
from npuseal.schema import sha256
from projects import REPOSITORY, Folder

SIM = "toolchains/targets/sim.toml"
MASK = "graphs/mask/graph.yaml.j2"
IMPORT = ("graph=mask", "nbg=erf.nb")
X = np.random.default_rng(0).integers(0, 256, (3, 481), np.uint8)
Y = Oracle(graph_from())({"x": X})["y"]
CONTRACT = """\
inputs:
  x: {dtype: int16, shape: [2], quantisation: fixed_point, position: -2}
outputs:
  y: {dtype: int32, shape: [1], quantisation: none}
"""
MIXED = {
    "inputs": [TensorSpec((3, 2), "int16", fixed_point_pos=-2), TensorSpec((4,), "int8", scale=1e-7, zero_point=-3)],
    "outputs": [TensorSpec((5, 1), "float32"), TensorSpec((1,), "int32")],
}


def npz(**arrays):
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


def vectors_of(graph, **files):
    return all_vectors(graph, "vectors", [(f"{name}.npz", data) for name, data in files.items()])


@pytest.fixture(scope="module")
def imported(built, tmp_path_factory):
    """A project in which erf_mask's NBG has been sealed as the contract `mask`. Tests must not change it."""
    folder = Folder.create(tmp_path_factory.mktemp("imported"))
    shutil.copy(built / "build/sim/erf_mask/graph.nb", folder / "erf.nb")
    assert "scons graph=mask target=sim nbg=erf.nb" in folder.npuseal("nbg", "erf.nb", "--to-graph", "mask").stdout
    folder.write("graphs/mask/vectors/speech.npz", npz(input0=X, output0=Y))
    assert "on the simulator, not on hardware: 3 vectors, 0 of 1,443 bytes differ" in folder.scons(*IMPORT).stdout
    return folder


@pytest.fixture
def copy(imported, tmp_path):
    return Folder(shutil.copytree(imported.root, tmp_path / "copy"))


def test_vectors_are_one_frame_or_many_and_follow_the_standard_ones():
    found = vectors_of(graph_from(), one=npz(x=X[0]), many=npz(x=np.asfortranarray(X), y=Y))
    assert found.names[5:] == ("realistic", "one.npz", "many.npz[0]", "many.npz[1]", "many.npz[2]")
    assert found.inputs[6 * 481 :] == X[0].tobytes() + X.tobytes()
    assert found.expected[6 * 481 :] == Y[0].tobytes() + Y.tobytes()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (npz(x=X.astype(np.int64)), "x: expected uint8, found int64"),
        (npz(x=X.T), r"expected shape \[481\].*found \[481, 3\]"),
        (npz(x=X, Y=Y), "unknown input or output 'Y'"),
        (npz(y=Y), "expected an array named 'x'"),
        (npz(x=X, y=Y[0]), "3 in x, 1 in y"),
        (npz(x=X, y=Y ^ 1), "its outputs disagree with the oracle.*frame 0 at y"),
        (npz(x=np.zeros((10_001, 481), np.uint8)), "over the limits of 10,000 frames"),
        (npy(X), "expected a .npz file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_vector_is_an_error_that_names_its_file(data, message):
    with pytest.raises(InputError, match=f"^vectors/mine.npz: .*{message}"):
        vectors_of(graph_from(), mine=data)


def test_given_outputs_may_be_within_the_tolerance_but_the_oracle_is_what_counts():
    graph = graph_from(ERF_MASK.replace("tolerance: 0", "tolerance: 1"))
    assert vectors_of(graph, mine=npz(x=X, y=Y ^ 1)).expected.endswith(Y.tobytes())


def test_a_contracts_vectors_need_finite_outputs():
    graph, x = graph_from(CONTRACT.replace("int32", "float32")), np.zeros(2, np.int16)
    with pytest.raises(InputError, match="named 'y'"):
        vectors_of(graph, mine=npz(x=x))
    with pytest.raises(InputError, match="NaN"):
        vectors_of(graph, mine=npz(x=x, y=np.float32([np.nan])))


@given(st.integers(0, 10**6), st.integers(0, 255))
def test_a_damaged_npz_is_read_rightly_or_is_an_input_error(offset, value):
    graph, arrays = graph_from(CONTRACT), {"x": np.int16([1, 2]), "y": np.int32([3])}
    data = bytearray(npz(**arrays))
    data[offset % len(data)] = value
    try:
        found = vectors_of(graph, mine=bytes(data))
    except InputError:
        return
    assert (found.inputs, found.expected) == (arrays["x"].tobytes(), arrays["y"].tobytes())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", position: -2", "", ":2: inputs.x.position: .* go together"),
        ("quantisation: fixed_point, ", "", "go together"),
        ("position: -2", "position: 128", "less than or equal to 127"),
        ("position: -2", "position: 2, scale: 0.25", "takes no scale"),
        ("int16", "float16", "expected none for float16"),
        (", quantisation: none", "", "outputs.y.scale: this field is required"),
        ("  y:", "  x:", "already defined"),
    ],
)
def test_a_wrong_contract_is_an_error(old, new, message):
    with pytest.raises(InputError, match=message):
        graph_from(CONTRACT.replace(old, new))


def test_every_quantisation_goes_from_the_nbg_to_the_runners_table(context):
    data, target = build_nbg(version=0x10020, product=0x15, **MIXED), DEFAULTS.target("sim")
    text = contract_text(data, "n")
    graph = graph_from(text)
    assert [tensor.quantisation for tensor in graph.tensors] == ["fixed_point", "affine", "none", "none"]
    assert graph.tensors[0].dequantise(np.int16([3])) == 12
    check_nbg(data, "n", graph, target)
    runner = parse_elf(context.programs(target).runner(graph, data).binary, "run")
    check(DEFAULTS.policy("run"), Subject(runner, target, graph, data)).require_pass("run")
    for new, field in (("fixed_point, position: 2", "position"), ("affine, scale: 4", "scale count")):
        other = graph_from(text.replace("fixed_point, position: -2", new))
        with pytest.raises(RefusedError, match=r"input 0 .*found int16\[2, 3\], fixed point at position -2"):
            check_nbg(data, "n", other, target)
        with pytest.raises(RefusedError, match=f"'input0': {field}: expected"):
            check(DEFAULTS.policy("run"), Subject(runner, target, other, data)).require_pass("run")


@pytest.mark.parametrize(
    ("name", "data", "status", "message"),
    [
        ("mask", build_nbg(), 2, "already a graph named mask"),
        ("erf_mask", build_nbg(), 2, "already a graph named erf_mask"),
        ("../up", build_nbg(), 2, "no valid graph named '../up'"),
        ("new", build_nbg(outputs=[TensorSpec(dtype="bfloat16")]), 2, "output 0: expected .* found bfloat16"),
        ("new", flipped(build_nbg(), -1), 1, "CRC"),
    ],
    ids=["own", "shipped", "path", "bfloat16", "damaged"],
)
def test_to_graph_writes_nothing_unless_all_is_well(project, name, data, status, message):
    mine, nbg = project.write(MASK, "mine"), project.write("n.nb", data)
    assert re.search(message, project.npuseal("nbg", nbg, "--to-graph", name, status=status).stderr)
    assert list(project.root.rglob("*.j2")) == [mine]
    assert mine.read_text() == "mine"


@pytest.mark.slow
def test_an_imported_bundle_has_no_compiler_and_goes_all_the_way_to_an_image(copy, built):
    path = copy.bundle("mask")
    bundle = verified(path.read_bytes()).bundle
    assert bundle.manifest.origin == "imported"
    assert not [name for name in bundle.members if "compile" in name]
    made = [each["name"] for each in json.loads(bytes(bundle.member("provenance.json")))["subject"]]
    assert made == ["bin/run", "lib/libnpuseal_mask.so"]
    assert re.search("bin/compile +only in A", copy.npuseal("diff", built.bundle(), path).stdout)
    copy.npuseal("keygen", "--out", "k")
    copy.npuseal("trust", "add", "k.pub")
    copy.npuseal("approve", path, "--key", "k.key")
    copy.npuseal("image", "new", "root")
    copy.npuseal("publish", path, "--image", "root")
    copy.npuseal("audit", "root")


def test_verify_holds_an_import_to_its_origin_its_pin_and_its_target(imported):
    data = imported.bundle("mask").read_bytes()
    with pytest.raises(RefusedError, match="a bare contract cannot be compiled"):
        verified(resealed(data, origin="simulator"))
    with pytest.raises(RefusedError, match="no place in a bundle: bin/compile"):
        verified(resealed(data, {"bin/compile": b""}))
    pin = b'"pins":{"sim":"%s"}' % (b"a" * 64)
    with pytest.raises(RefusedError, match="which mask pins for sim"):
        verified(resealed(data, {"graph.json": lambda text: text.replace(b'"pins":{}', pin)}))
    target = DEFAULTS.target("sim").model_copy(update={"origins": ("imported",)})
    with pytest.raises(RefusedError, match="qualified on the simulator, which the target sim does not accept"):
        verify(open_bundle(data, "b.tar"), target, DEFAULTS.policy)


def test_the_files_content_is_an_input_and_its_name_is_not(copy):
    data = (copy / "erf.nb").read_bytes()
    copy.write("a $name #1.nb", data)
    assert "is up to date" in copy.scons("graph=mask", "nbg=a $name #1.nb").stdout
    copy.write("erf.nb", flipped(data, 3000))
    assert "erf.nb: CRC" in copy.scons(*IMPORT, status=1).stderr


def test_a_graph_with_nodes_takes_an_import_that_matches_its_pin(copy):
    digest = sha256((copy / "erf.nb").read_bytes())
    copy.write("graphs/mask/vectors/speech.npz", npz(x=X))
    for pin, status, message in (
        (f"sim: {'a' * 64}", 1, f"which mask pins for sim, found {digest}"),
        (f"simm: {digest}", 2, "pins: unknown target 'simm'"),
        (f"sim: {digest}", 0, "9 vectors, 0 of 4,329 bytes differ"),
    ):
        copy.write(MASK, f"{UNPINNED}pins: {{{pin}}}\n")
        assert message in copy.scons(*IMPORT, status=status).output


def test_a_run_that_fails_is_refused(copy, imported):
    copy.write("graphs/mask/vectors/wrong.npz", npz(input0=X[0], output0=Y[1]))
    errors = copy.scons(*IMPORT, status=1).stderr
    assert "disagrees with its vectors" in errors
    assert "the vector 'wrong.npz'" in errors
    assert copy.digest("mask") == imported.digest("mask")


def unqualified(project, reason):
    """Whether the simulator was started."""
    shutil.rmtree(project / "build/sim/mask/logs")
    printed = project.scons(*IMPORT).stdout
    assert "Sealed dist/mask-sim.tar, but it is NOT QUALIFIED" in printed
    assert f"NOT QUALIFIED: {reason}" in printed
    assert open_bundle(project.bundle("mask").read_bytes(), "b").manifest.qualification.ran_on is None
    return (project / "build/sim/mask/logs").exists()


def test_a_contract_without_vectors_is_not_qualified(copy):
    shutil.rmtree(copy / "graphs/mask/vectors")
    assert not unqualified(copy, "the contract has no vectors")
    assert "but it is NOT QUALIFIED" in copy.npuseal("verify", copy.bundle("mask")).stdout
    assert "no vectors to run" in copy.npuseal("run", copy.bundle("mask"), "qualify", status=3).stderr


def test_the_simulator_is_never_started_for_a_target_that_does_not_accept_it(copy):
    copy.edit(SIM, '"simulator", ', "")
    assert not unqualified(copy, "the target sim does not accept the simulator")
    assert "was not started" in copy.npuseal("run", copy.bundle("mask"), "qualify", status=3).stderr
    assert "nbg=FILE" in copy.scons("graph=erf_mask", status=3).stderr
    assert not list(copy.root.rglob("*.log"))


def test_a_version_that_the_simulator_cannot_load_is_not_qualified(copy):
    copy.edit(SIM, "0x00010020", "0x00020000")
    inputs, outputs = ([TensorSpec((481,), "uint8", scale=1 / steps, zero_point=128)] for steps in (32, 128))
    copy.write("erf.nb", build_nbg(product=0x15, inputs=inputs, outputs=outputs))
    assert not unqualified(copy, "the simulator cannot load NBG version 0x00020000")


def test_a_chip_that_the_simulator_does_not_know_is_not_qualified(copy):
    copy.edit(SIM, "GCNANOULTRA31_VIP2_PID0X15", "NEXT_YEARS")
    assert unqualified(copy, "the simulator does not know the target's chip.name")


def test_a_fixed_point_nbg_runs(project, context):
    """No graph file can say this, so the NBG is compiled from a changed model."""
    erf, target = graph_from(ERF_MASK.replace("uint8", "int8").replace(", zero_point: 128", "")), DEFAULTS.target("sim")
    tensors = [t.model_copy(update={"scales": (), "position": p}) for t, p in zip(erf.tensors, (5, 7), strict=True)]
    program = context.programs(target).compile_program(
        Graph.model_construct(**erf.model_dump() | {"nodes": erf.nodes, "tensors": tensors})
    )
    project.write(
        "erf.nb",
        compile_twice(
            LoggingDevice(context.device(target), project / "logs"),
            compile_task(program.binary, context.limits(erf)),
        ),
    )
    assert "fixed point at position 7" in project.npuseal("nbg", "erf.nb", "--to-graph", "mask").stdout
    x = X.view(np.int8)
    project.write("graphs/mask/vectors/speech.npz", npz(input0=x, output0=Oracle(erf)({"x": x})["y"]))
    for runtime in ("timvx", "openvx"):
        assert "3 vectors, 0 of 1,443 bytes differ" in project.scons(*IMPORT, f"runtime={runtime}").stdout


def test_a_target_may_refuse_imports(copy):
    copy.edit(SIM, ', "imported"', "")
    assert "its origin is imported, and the target sim accepts" in copy.scons(*IMPORT, status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["graph=mask"], 2, "mask is a bare contract"),
        (["graph=mask", "nbg="], 2, "expected a file"),
        (["graph=mask", "nbg=absent.nb"], 2, "absent.nb: cannot be read"),
        (["graph=mask", "nbg=build/sim/mask/graph.nb"], 2, "Copy it elsewhere"),
        (["graph=mask,erf_mask", "nbg=erf.nb"], 2, "one graph and one target"),
        ([*IMPORT, "target=sim,a311d"], 2, "one graph and one target"),
        ([*IMPORT, "target=a311d"], 1, "expected product 0x00000088"),
    ],
)
def test_a_wrong_import_says_why(copy, arguments, status, message):
    assert message in copy.scons(*arguments, status=status).stderr


def test_one_toml_file_adds_a_board(project):
    (short,) = re.findall(r"```toml\n(.*?)```", (REPOSITORY / "docs/targets.md").read_text(), re.DOTALL)
    chip = tomlkit.dumps({"chip": DEFAULTS.target("imx8mp").chip.model_dump()})
    example = f'origins = ["simulator", "imported"]\nnbg_versions = [0x00010020]\n{chip}'
    project.write("toolchains/targets/short.toml", short)
    project.write("toolchains/targets/myboard.toml", example)
    listed = {each["name"]: each for each in json.loads(project.npuseal("targets", "--json").stdout)["targets"]}
    assert listed["myboard"]["chip"]["customer_id"] == listed["short"]["chip"]["customer_id"] == 0x9F
    assert 0x1000E in listed["a311d"]["nbg_versions"]
    assert "product 0x9f" in project.scons("graph=erf_mask", "target=myboard").stdout
    assert "erf_mask for myboard" in project.npuseal("verify", project.bundle(target="myboard")).stdout


def test_a_broken_file_is_listed_among_the_others(project):
    project.write(MASK, CONTRACT)
    project.write("graphs/broken/graph.yaml.j2", "inputs: 3")
    project.write("toolchains/targets/broken.toml", "chip = 3")
    listed = {each["name"]: each for each in json.loads(project.npuseal("graphs", "--json", status=2).stdout)["graphs"]}
    assert (listed["mask"]["contract"], listed["erf_mask"]["operations"]) == (True, {"Erf": 1})
    assert "graphs/broken/graph.yaml.j2:1" in listed["broken"]["error"]
    assert "int16[2], fixed point at position -2" in project.npuseal("graphs", status=2).stdout
    assert re.search("(?s)Khadas VIM3.*broken.toml: chip", project.npuseal("targets", status=2).stdout)
