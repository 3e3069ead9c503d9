import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphs import ERF_MASK, graph_from, npy
from npuseal.conformance.comparison import compare
from npuseal.conformance.vectors import standard_vectors, xorshift32
from npuseal.data.arrays import parse_npy
from npuseal.errors import InputError
from npuseal.graph.oracle import Oracle


def test_a_parameter_sets_the_shape_and_outputs_are_inferred():
    assert [tensor.shape for tensor in graph_from().tensors] == [(481,), (481,)]
    assert [tensor.shape for tensor in graph_from(bins="257").tensors] == [(257,), (257,)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scale: 0.03125", "scale: -1", r":4: inputs.x.scale\[0\]: expected a positive number"),
        ("scale: 0.03125", "scale: .nan", r":4: inputs.x.scale"),
        ("scale: 0.03125", "scale: true", r":4: inputs.x.scale"),
        ("scale: 0.03125, ", "", r":4: inputs.x.scale: this field is required for uint8"),
        ("scale: 0.03125", "scale: [1, 2]", r":4: inputs.x.scale: expected 1 of them, found 2"),
        ("0.03125, zero_point: 128", "1, zero_point: 256", r":4: inputs.x.zero_point: expected 0 to 255"),
        ("x: {dtype: uint8", "x: {dtype: uint9", r":4: inputs.x.dtype: expected 'uint8'.* found 'uint9'"),
        ("x: {dtype: uint8", "x: {dtype: float16", r":4: inputs.x.scale: float16 takes no scale"),
        ("[{{ bins }}]", "[0]", r":4: inputs.x.shape\[0\]: expected greater than or equal to 1"),
        ("[{{ bins }}]", "[100000, 100000]", r":4: inputs.x.shape: .* is over the limits"),
        ("{{ bins }}", "{{ bnis }}", r":4: 'bnis' is undefined"),
        ("{{ bins }}", "{{ bins }", r":4: unexpected"),
        ("{{ bins }}", "{{ ''.__class__ }}", r":4: .*unsafe"),
        ("{{ bins }}", "[" * 100, r"not valid YAML|over the limits"),
        ("op: Erf", "op: Erff", r":6: nodes\[0\].op: unknown operation 'Erff'\nDid you mean Erf\?"),
        ("op: Erf", "op: Erf\n    attributes: {a: 1}", r":7: nodes\[0\].attributes.a: unknown field"),
        ("inputs: [x]", "inputs: [z]", r":7: nodes\[0\].inputs: unknown tensor 'z'"),
        ("inputs: [x]", "inputs: [x, x]", r":7: nodes\[0\].inputs: Erf 'y': expected X, found 2"),
        ("inputs: [x]", "inputs: [x, y]", r":6: nodes\[0\]: a cycle: y -> y"),
        ("    inputs: [x]", "\tinputs: [x]", r":7: not valid YAML(.|\n)*not tabs"),
        ("y: {dtype", "y: {shape: [400], dtype", r":9: nodes\[0\].outputs.y.shape: Erf 'y': expected \[481\]"),
        ("y: {dtype: uint8", "y: {dtype: int16", "int16 needs a position"),
        ("y: {dtype", "x: {dtype", r":9: nodes\[0\].outputs.x: a tensor of this name is already defined"),
        ("nodes:", "  z: {dtype: float16, shape: [1]}\nnodes:", r":5: inputs.z: nothing uses this tensor"),
        ("outputs: [y]", "outputs: [y, x]", r":10: outputs: expected each to be a node's output"),
        ("tolerance: 0", "tolerance: 0\ntolerance: 1", r":12: tolerance: this key appears twice"),
        ("tolerance: 0", "tolerence: 0", r":11: tolerence: unknown field"),
    ],
)
def test_a_mistake_names_file_line_and_field(old, new, message):
    assert old in ERF_MASK
    with pytest.raises(InputError, match=message) as error:
        graph_from(ERF_MASK.replace(old, new))
    assert error.value.message.startswith("g/graph.yaml.j2:")


def test_lines_are_those_of_the_template_through_loops_and_includes():
    text = "inputs:\n{% for i in range(9) %}\n  x{{ i }}: {dtype: float16, shape: [1]}\n{% endfor %}\n{% include 'n' %}"
    with pytest.raises(InputError, match=r"^g/n:2: outputs"):
        graph_from(text, {"n": b"nodes: []\noutputs: []"})
    with pytest.raises(InputError, match=r"^g/graph.yaml.j2:3: inputs.x8.shape"):
        graph_from(text.replace("[1]", "[{{ 8 - i }}]"), {"n": b"nodes: []\noutputs: [y]"})


def test_a_parameter_must_have_the_type_of_its_default():
    with pytest.raises(InputError, match=r":2: param.bins: expected a whole number, found '1\], evil: \[2'"):
        graph_from(bins="1], evil: [2")


@pytest.mark.parametrize(
    "saved",
    [
        ERF_MASK.replace("\n", "\r\n").encode(),
        ERF_MASK.encode("utf-8-sig"),
        ERF_MASK.encode("utf-16"),
        ERF_MASK.replace("uint8", "UINT8").replace("0.03125", "3125e-05").rstrip().encode(),
    ],
)
def test_a_file_as_users_save_it_gives_the_same_graph(saved):
    assert graph_from(saved) == graph_from()


def test_an_alias_bomb_is_refused():
    levels = "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12))
    with pytest.raises(InputError, match="over the limits"):
        graph_from(f"a0: &a0 [1]\n{levels}")


@given(st.integers(0, len(ERF_MASK)), st.integers(0, 9), st.text("{}[]%#:,-&*!|>'\"\n\t x0.?@<", max_size=6))
def test_any_edit_gives_a_graph_or_our_error(start, length, insertion):
    try:
        graph = graph_from(ERF_MASK[:start] + insertion + ERF_MASK[start + length :])
    except InputError as error:
        assert error.message.startswith("g/graph.yaml.j2")  # noqa: PT017
    else:
        assert graph.nodes


def test_npy_files_are_read_in_any_order_and_endianness():
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert parse_npy(npy(np.asfortranarray(array.astype(">i4"))), "w").tobytes() == array.tobytes()


@given(st.integers(0, 133), st.binary(max_size=3))
def test_a_damaged_npy_file_gives_an_array_or_our_error(start, insertion):
    data = npy(np.arange(6, dtype=np.uint8))
    try:
        assert parse_npy(data[:start] + insertion + data[start + 1 :], "w").size
    except InputError as error:
        assert error.message.startswith("w: ")  # noqa: PT017


def test_the_oracle_equals_a_table_made_with_math_erf():
    graph = graph_from()
    table = bytes(min(255, round(math.erf((code - 128) / 32) * 128) + 128) for code in range(256))
    inputs = standard_vectors(graph)
    assert Oracle(graph).stream(inputs) == inputs.translate(table)


def test_the_six_vectors_are_the_specified_ones():
    graph = graph_from()
    zero, low, high, ramp, noise, realistic = graph.unpack(graph.inputs, standard_vectors(graph))["x"]
    assert [set(zero), set(low), set(high)] == [{128}, {0}, {255}]
    assert list(ramp) == [index % 256 for index in range(481)]
    assert min(len(set(noise)), len(set(realistic))) > 50
    assert xorshift32(1, 2463534242)[0] == 723471715 >> 24  # the example in Marsaglia's paper


def test_a_comparison_gives_the_count_the_largest_error_and_the_first_place():
    found = bytearray(962)
    found[490], found[500] = 1, 7
    comparison = compare(graph_from(), bytes(962), found)
    assert not comparison.passed
    assert comparison.describe() == (
        "2 of 962 bytes differ, by at most 7 codes; 2 are over the tolerance, "
        "the first in frame 1 at y[9]: expected 0, found 1"
    )


def test_a_refused_item_does_not_make_its_list_too_short():
    with pytest.raises(InputError, match=r"^[^\n]*shape\[0\][^\n]*$"):
        graph_from(ERF_MASK.replace("{{ bins }}", "0"))
