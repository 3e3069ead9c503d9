"""The builder, and the one validator behind it, graph files, models and stored graphs."""

import json
import pickle

import numpy as np
import pytest

from graphs import graph_from
from npuseal import Encoding, GraphBuilder, InputError, Project, save_graph
from npuseal.frontends.yaml.load import load_graph
from npuseal.graph.oracle import Oracle
from npuseal.graph.storage import StoredGraph, graph_files

CODES = Encoding(dtype="uint8", scales=[1 / 32], zero_point=128)


@pytest.fixture
def builder():
    builder = GraphBuilder("g")
    builder.input("x", [2, 3], CODES)
    return builder


@pytest.fixture
def graph(builder):
    builder.constant("c", np.uint8([129]), CODES)
    builder.node("Split", ["x"], {"a": CODES, "b": CODES}, {"axis": 1, "split": [1, 2]}, name="layer")
    builder.node("Add", ["b", "c"], {"y": CODES}, name="layer")
    return builder.build(["y"], pins={"sim": "0" * 64})


def test_the_docstrings_example_is_erf_mask():
    scope = {"GraphBuilder": GraphBuilder, "Encoding": Encoding}
    exec("\n".join(map(str.strip, GraphBuilder.__doc__.partition("Example:")[2].splitlines())), scope)
    assert scope["graph"] == graph_from().replace(pins={})


def test_a_node_has_several_outputs_and_need_not_use_them_all(graph):
    assert [tensor.shape for tensor in graph.select(["a", "b"])] == [(2, 1), (2, 2)]
    assert Oracle(graph)({"x": np.uint8([[1, 2, 3], [4, 5, 6]])})["y"].tolist() == [[3, 4], [6, 7]]


def test_nodes_get_unique_names_and_are_indexed(graph):
    split, add = graph.nodes
    assert (split.name, add.name) == ("layer", "layer#2")
    assert (graph.producers["b"], graph.consumers["b"], graph.consumers["a"]) == (split, [add], [])


def test_a_graph_comes_back_from_its_folder_and_from_storage(graph, tmp_path):
    save_graph(graph, Project(tmp_path))
    assert load_graph(Project(tmp_path), "g") == graph
    files = graph_files(graph)
    assert StoredGraph.model_validate_json(files["graph.json"]).load(files["constants.bin"], "b") == graph


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.input("x", [1], CODES), "inputs.x: a tensor of this name is already defined"),
        (lambda b: b.input("", [1], CODES), "expected a name"),
        (lambda b: b.input("z", [], CODES), "one or more axes"),
        (lambda b: b.input("z", [1] * 7, CODES), "over the limits of 6 axes"),
        (lambda b: b.input("z", [1], Encoding(dtype="int8", scales=[1.0], axis=0)), "an axis of a constant"),
        (lambda b: b.input("z", [1], Encoding(dtype="int8", scales=[1.0], position=3)), "no other type takes one"),
        (lambda b: b.constant("c", np.float32([1]), CODES), "expected codes of uint8, found float32"),
        (lambda b: b.constant("c", np.float16([np.inf]), Encoding(dtype="float16")), "expected finite numbers"),
        (lambda b: b.node("Add", [None, "x"], {"y": CODES}), "expected A, B, found 1 inputs"),
        (lambda b: b.node("Concat", ["x", "x", None, "x"], {"y": CODES}, {"axis": 0}), "found 3 inputs"),
        (lambda b: b.node("Split", ["x"], {"y": CODES}, {"split": [1, 1]}), "expected 2 outputs, found 1"),
        (lambda b: b.node("Split", ["x"], {"y": CODES}, {"split": [1, 2]}), "add up to 2"),
        (lambda b: b.node("Relu", ["x"], {"": CODES}, name="r"), "a name of its own"),
        (lambda b: b.build([]), "one or more tensors"),
        (lambda b: b.build(["y"]), "unknown tensor 'y'"),
    ],
)
def test_a_wrong_call_is_refused_and_changes_nothing(builder, call, message):
    with pytest.raises(InputError, match=message) as caught:
        call(builder)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    builder.node("Erf", ["x"], {"y": CODES})
    assert [tensor.name for tensor in builder.build(["y"]).tensors] == ["x", "y"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: g["nodes"].reverse(), "out of order: Add 'layer#2' comes before the node that computes 'b'"),
        (lambda g: g["nodes"][1].update(name="layer"), "a name that no other node has"),
        (lambda g: g["nodes"][1].update(inputs=["y", "c", "b"]), "out of order"),
        (lambda g: g["nodes"][1].update(attributes={"a": 1}), "attributes.a: Add 'layer#2': unknown field"),
        (lambda g: g["nodes"][1].update(outputs=["a"]) or g.update(outputs=["y"]), "already defined"),
        (lambda g: g["tensors"].pop(), "one definition of each tensor"),
        (lambda g: g["tensors"][0].update(zero_point=256), "expected 0 to 255"),
        (lambda g: g["tensors"][0].update(scales=[1, 2]), "expected 1 of them"),
        (lambda g: g["tensors"][1].update(offset=1), "lies outside"),
        (lambda g: g["tensors"][1].update(shape=[1], offset=None), "unknown tensor 'c'"),
        (lambda g: g.update(inputs=["x", "c"]), "a constant cannot be an input"),
        (lambda g: g.update(outputs=["y", "x"]), "a node's output"),
        (lambda g: g.update(tolerance=-1), "tolerance: expected 0 to"),
    ],
)
def test_a_stored_graph_is_held_to_the_same_rules(graph, change, message):
    files = graph_files(graph)
    change(fields := json.loads(files["graph.json"]))
    with pytest.raises(InputError, match=f"^b.tar: .*{message}"):
        StoredGraph.model_validate(fields).load(files["constants.bin"], "b.tar")
