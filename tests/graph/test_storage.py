import pytest

from npuseal import Encoding, GraphBuilder
from npuseal.errors import InputError
from npuseal.graph.storage import StoredGraph, graph_files
from npuseal.schema import parse_json


def negated(size):
    builder, encoding = GraphBuilder("g"), Encoding(dtype="uint8", scales=[1], zero_point=128)
    builder.input("x", [size], encoding)
    builder.node("Neg", ["x"], {"y": encoding})
    return builder.build(["y"])


def test_a_stored_graph_opens_though_it_is_too_large_to_build_today():
    stored = graph_files(negated(12345))["graph.json"].replace(b"12345", b"70000000")
    assert parse_json(StoredGraph, stored, "graph.json").load(b"", "graph.json").by_name["y"].size == 70_000_000
    with pytest.raises(InputError, match="limit of 67,108,864 values"):
        negated(70_000_000)
