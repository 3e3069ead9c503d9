"""Pairs of state: what the validator takes, and that files and passes keep them."""

import json

import numpy as np
import pytest

from npuseal import Encoding, GraphBuilder, InputError, Project, save_graph
from npuseal.conformance.rounding import first_nodes, with_taps
from npuseal.frontends.yaml.load import load_graph
from npuseal.graph.oracle import Oracle
from npuseal.graph.passes import run_passes
from npuseal.graph.state import State
from npuseal.graph.storage import StoredGraph, graph_files
from npuseal.graph.validate import validate
from npuseal.quantise.per_channel import with_one_scale

CODES = Encoding(dtype="uint8", scales=[1.0], zero_point=100)


def recurrent(state):
    """Adds x to h, through nodes that the passes remove; y is a per-channel layer on it."""
    builder = GraphBuilder("g")
    for name in "xh":
        builder.input(name, [1, 2], CODES)
    builder.constant("w", np.eye(2, dtype=np.int8), Encoding(dtype="int8", scales=[1.0, 2.0], axis=1))
    builder.node("Reshape", ["h"], {"same": CODES}, {"shape": [1, 2]})
    builder.node("Add", ["x", "same"], {"sum": CODES})
    builder.node("Requantize", ["sum"], {"next": CODES})
    builder.node("Gemm", ["sum", "w"], {"y": Encoding(dtype="uint8", scales=[1.0], zero_point=0)})
    return builder.build(["y", "next"], state=state)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"hh": "next"}, "hh"),
        ({"h": "sum"}, "sum"),
        ({"h": "next", "x": "y"}, "expected an input that is not state"),
        ({"h": "y"}, "expected one shape and encoding"),
    ],
)
def test_a_bad_pair_is_refused(state, message):
    with pytest.raises(InputError, match=message):
        recurrent(state)


def test_both_kinds_of_file_keep_it(project):
    graph = recurrent({"h": "next"})
    files = graph_files(graph)
    stored = StoredGraph.model_validate(json.loads(files["graph.json"])).load(files["constants.bin"], "")
    save_graph(graph, Project(project.root))
    assert stored.state == load_graph(Project(project.root), "g").state == (("h", "next"),)


def test_rewrites_keep_it_and_probes_drop_it():
    graph = recurrent({"h": "next"})
    rewritten = with_one_scale(run_passes(graph))
    validate(rewritten)
    assert len(rewritten.nodes) < len(graph.nodes)
    for each in (graph, rewritten):
        assert list(State(each).stream(Oracle(each), bytes([101, 102] * 3))) == [1, 4, 2, 8, 3, 12]
    assert first_nodes(graph, 2).state == with_taps(graph, ["sum"])[0].state == ()
