import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from bundles import flipped, resealed
from npuseal import Encoding, GraphBuilder
from npuseal.bundle.diff import differences
from npuseal.bundle.provenance import read_tools
from npuseal.bundle.seal import open_bundle
from npuseal.errors import RefusedError
from npuseal.graph.storage import graph_files
from npuseal.schema import canonical
from projects import Folder


@pytest.fixture(scope="module")
def data(built):
    return built.bundle().read_bytes()


def between(a, b):
    return {(each.section, each.item): each for each in differences(open_bundle(a, "a"), open_bundle(b, "b"))}


def test_identical_bundles(built):
    assert "are identical" in built.npuseal("diff", built.bundle(), built.bundle()).stdout


def test_a_parameter_is_traced_through_the_tensors_the_nbg_and_the_files(built, tmp_path):
    copy = Folder(shutil.copytree(built.root, tmp_path / "copy"))
    copy.scons("graph=erf_mask", "param.bins=257", "-j2")
    printed = copy.npuseal("diff", built.bundle(), copy.bundle()).stdout
    assert "x  uint8[481], scale 0.03125, zero point 128 -> uint8[257]" in printed
    assert "section 1 (inputs)" in printed
    found = json.loads(copy.npuseal("diff", built.bundle(), copy.bundle(), "--json").stdout)
    assert (found["identical"], found["a"], found["b"]) == (False, built.digest(), copy.digest())
    assert {each["section"] for each in found["differences"]} == {"manifest", "graph", "tensors", "nbg", "files"}


def with_graph(data, graph, **changes):
    return resealed(data, graph_files(graph) | changes)


def with_constant(data, values, scale=1.0, **changes):
    builder, codes = GraphBuilder("erf_mask"), Encoding(dtype="int8", scales=[1.0])
    builder.input("x", [1, 1], codes)
    builder.constant("w", np.int8([values]), Encoding(dtype="int8", scales=[1.0] * (len(values) - 1) + [scale], axis=1))
    builder.node("MatMul", ["x", "w"], {"z": codes})
    return with_graph(data, builder.build(["z"]), **changes)


def test_constants_and_their_scales(data):
    first = with_constant(data, [1, 2])
    assert between(data, first)["constants", "w"].a is None
    assert between(first, data)["graph", "outputs"].a == "z"
    note = between(first, with_constant(data, [1, 9]))["constants", "w"].note
    assert note == "1 of 2 stored values differ, by at most 7"
    assert between(first, with_constant(data, [1, 2, 3]))["constants", "w"].b.startswith("3 bytes")
    rescaled = between(first, with_constant(data, [1, 2], scale=2.0))
    assert [key for key in rescaled if key[0] != "files"] == [("tensors", "w")]
    with pytest.raises(RefusedError, match="lies outside"):
        between(first, with_constant(data, [1, 2], **{"constants.bin": b"1"}))


def test_a_change_shows_in_the_first_of_two_nodes_that_were_given_one_name(data):
    def chain(first):
        builder, codes = GraphBuilder("erf_mask"), Encoding(dtype="int8", scales=[1.0])
        builder.input("x", [4], codes)
        builder.node(first, ["x"], {"y": codes}, name="layer")
        builder.node("Erf", ["y"], {"z": codes}, name="layer")
        return with_graph(data, builder.build(["z"]))

    assert between(chain("Tanh"), chain("Relu"))["nodes", "layer"].b == "y = Relu(x)"


def test_nodes_tools_results_and_waivers(data):
    def waive(text):
        report = json.loads(text)
        report["results"][0] |= {"status": "waived", "note": "known", "findings": [{"message": "it is odd"}]}
        return canonical(report)

    def rename(text):
        graph = json.loads(text)
        graph["nodes"][0]["name"] = "mask"
        return canonical(graph)

    tools = read_tools(open_bundle(data, "a"))
    newer = replace(tools, packages=(tools.packages[0].model_copy(update={"version": "99"}), *tools.packages[1:]))
    found = between(data, resealed(data, {"policy/run.json": waive, "graph.json": rename}, newer, origin="imported"))
    values = {section: each.b for (section, _), each in found.items()}
    assert values["manifest"] == "imported"
    assert found["nodes", "mask"].b == "y = Erf(x)"
    assert values["tools"].startswith("99, sha256")
    assert (values["policy"], values["waivers"]) == ("waived", "known (it is odd)")


def test_a_damaged_or_unreadable_bundle_is_not_compared(built, project, data):
    assert (
        "changed after"
        in project.npuseal("diff", built.bundle(), project.write("b", flipped(data, 9000)), status=1).stderr
    )
    assert "expected a bundle" in project.npuseal("diff", "SConstruct", built.bundle(), status=2).stderr
