"""Typed kernel parameters, and the check that a plan computes its graph."""

import numpy as np
import pytest

from bundles import flipped
from cases import CASES
from npuseal.backend import equivalence, kernels
from npuseal.backend.equivalence import check_plan
from npuseal.backend.kernel import float_bits
from npuseal.backend.lowerings import lower
from npuseal.backend.plan import Plan
from npuseal.backend.table import table_of
from npuseal.errors import InputError, RefusedError
from npuseal.graph.passes import run_passes
from sketches import Sketch


def planned(case, dtype="uint8"):
    sketch = Sketch(dtype)
    graph = run_passes(sketch.graph((CASES[case] if isinstance(case, str) else case)(sketch)))
    return lower(graph), graph


def changed(plan, part, index, **changes):
    items = list(getattr(plan, part))
    items[index] = items[index].model_copy(update=changes)
    return plan.model_copy(update={part: tuple(items)})


def test_a_large_layer_is_checked_in_less_memory_and_as_strictly(monkeypatch):
    monkeypatch.setattr(equivalence, "LARGE", 0)
    plan, graph = planned("Gemm")
    check_plan(plan, graph, "p")
    without_bias = changed(plan, "steps", 0, inputs=plan.steps[0].inputs[:2])
    for wrong in (without_bias, plan.model_copy(update={"weights": flipped(plan.weights, 7)})):
        with pytest.raises(RefusedError, match="give other values"):
            check_plan(wrong, graph, "p")


def test_an_integer_given_for_a_float_is_that_float():
    assert list(kernels.kernel_named("Clip").words({"max": 6, "min": 0})) == [0, float_bits(6.0)]


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        (kernels.softmax, {"axis": 1.0}, "axis: expected int32_t, found 1.0"),
        (kernels.concat, {"axis": -1, "count": 2}, "axis: expected uint32_t, found -1"),
        (kernels.reshape, {"size": 4}, "size: expected const std::vector"),
        (kernels.max_pool, {"pad": (0, 0), "size": (1, 1), "stride": (1, 1)}, r"pad: expected .*4>&, found \(0, 0\)"),
        (kernels.kernel_named("LeakyRelu"), {"alpha": 1e39}, "alpha: expected float"),
        (kernels.softmax, {"axis": 0, "beta": 2.0}, r"expected the arguments \['axis'\]"),
    ],
)
def test_an_argument_of_another_type_is_refused(kernel, arguments, message):
    with pytest.raises(InputError, match=message):
        list(kernel.words(arguments))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "float16"])
@pytest.mark.parametrize("case", [case for case in CASES if "per-channel" not in case])
def test_every_lowering_computes_its_node_and_is_stored_whole(case, dtype):
    plan, graph = planned(case, dtype)
    stored = Plan.model_validate_json(plan.files()["plan.json"]).model_copy(update={"weights": plan.weights})
    check_plan(stored, graph, "p")
    assert table_of(stored) == table_of(plan)


@pytest.mark.parametrize("case", ["Conv", "Conv-per-channel", "Gemm-untransposed", "GRUCell", "Add"])
def test_every_bit_of_every_weight_counts(case):
    plan, graph = planned(case)
    for tensor in (each for each in plan.tensors if each.role == "constant"):
        for offset in np.linspace(0, tensor.load(None).nbytes - 1, 7, dtype=int):
            with pytest.raises(RefusedError, match=f"p does not compute the graph sketch: {graph.nodes[0].op} 't"):
                check_plan(
                    plan.model_copy(update={"weights": flipped(plan.weights, tensor.offset + offset)}), graph, "p"
                )


def chain(s):
    return s.node("Tanh", s.node("Erf", x := s.input(8), like=x), like=x)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("Tanh", lambda p: changed(p, "steps", 0, kernel="Erf"), "Tanh 't1': its steps give other values"),
        ("Tanh", lambda p: changed(p, "steps", 0, kernel="Cosh"), "does not know the kernel 'Cosh'"),
        ("Tanh", lambda p: changed(p, "tensors", 1, zero_point=3), "inputs and outputs are not the graph's"),
        ("Clip-unbounded", lambda p: changed(p, "steps", 0, arguments={"min": -9, "max": 3.95}), "other values"),
        ("Sub", lambda p: changed(p, "steps", 0, inputs=(1, 0)), "other values"),
        ("Softmax", lambda p: changed(p, "steps", 0, arguments={"axis": 1}), "other values"),
        ("Softmax", lambda p: changed(p, "steps", 0, arguments={}), "missing 1 required"),
        ("AveragePool", lambda p: changed(p, "steps", 0, kernel="Pool2d_AVG"), "other values"),
        ("Reshape", lambda p: changed(p, "steps", 0, arguments={"size": (120,)}), r"gives \[120\], not \[2, 10, 6\]"),
        ("Concat", lambda p: changed(p, "steps", 0, arguments={"axis": 1, "count": 2}), "told of 2 inputs"),
        ("GRUCell", lambda p: changed(p, "steps", 0, arguments={"units": 8, "reset_after": 0}), "expected reset_after"),
        ("Conv", lambda p: changed(p, "tensors", 2, zero_point=126), "other values"),
        ("Conv", lambda p: changed(p, "tensors", 2, role="transient"), "are not the graph's"),
        ("Conv-1d", lambda p: changed(p, "tensors", 2, scales=(1.0,)), "other values"),
        (chain, lambda p: changed(p, "tensors", 2, scales=(1.0,)), "its tensor 't1' is not the graph's"),
        (chain, lambda p: changed(p, "steps", 1, inputs=(0,)), "reads a tensor that is none of the node's"),
        (chain, lambda p: changed(p, "steps", 0, outputs=(1,)), "expected one step to write each"),
        (chain, lambda p: p.model_copy(update={"steps": p.steps[1:]}), "expected steps for each of its nodes"),
    ],
)
def test_a_plan_that_computes_something_else_is_refused(case, change, message):
    plan, graph = planned(case)
    with pytest.raises(RefusedError, match=message):
        check_plan(change(plan), graph, "p")


def test_a_plan_may_compute_a_node_in_another_way():
    plan, graph = planned("Relu")
    check_plan(changed(plan, "steps", 0, kernel="Clip", arguments={"min": 0, "max": 1e30}), graph, "p")


def test_a_layout_refuses_a_rank_that_it_cannot_hold():
    with pytest.raises(InputError, match="layout 1 cannot hold 7 axes"):
        table_of(changed(planned("Relu")[0], "tensors", 0, shape=(1,) * 7), 1)
