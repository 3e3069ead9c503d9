"""ONNX's own test cases for each operation that is taken. One is computed rightly, or refused with a reason.

The `onnx` package generates them. A case's data goes through Q and DQ, and its weights and settings become constants.
"""

import copy
import importlib
import pkgutil
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.case import node as generators
from onnx.reference import ReferenceEvaluator

from models import Net
from npuseal import import_model
from npuseal.errors import NpusealError
from npuseal.frontends.onnx.attributes import SUPPORTED_OPS
from npuseal.frontends.onnx.rewrites import REWRITES
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.oracle import Oracle

# Q is in every case. A Cast is taken only from bytes or to its own type, and a Where only around a Softplus.
# ONNX has no case of those.
CLAIMED = sorted(op for op in {*SUPPORTED_OPS, *REWRITES} - {"QuantizeLinear", "Cast", "Where"} if "." not in op)
ALL_DATA = {"Einsum", "Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Concat", "MatMul"}
WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "PRelu"}
TRAINING_RESULTS = {"Dropout", "LayerNormalization", "MaxPool"}  # nothing reads their outputs after the first
RUNNABLE_OPSET = 23
# ONNX Runtime lacks some of these forms, and one sample shows little. The case's own results are the judge.
ACCEPTED = ["unjudged-translation", "guessed-range", "lost-output", "odd-samples"]
CODES_IF_ROUNDED_ONCE, CODES_IF_ROUNDED_WITHIN = 1, 4
# The cases that may be refused, by a pattern for their names, and what the refusal must say. Any other must be taken.
REFUSALS = {
    "pool_.*dilations": "dilations: .* is not supported",
    "pool_3d|convtranspose_3d": r"expected \[N, C, W] or \[N, C, H, W]",
    "^test_attention.*(past|cache|nonpad|padded|softcap|qk_|bool|window|mask4d|fully)": "Attention",
    "^test_einsum": "Einsum",
    "select_last_index": "select_last_index: expected 0",
    "training": "only as it is after training",
    "clip_min_greater_than_max": "expected at most max",
    "gemm_high_rank_transpose": "transA: expected 0",
    "prelu_example": "a constant that varies along one axis",
    "pad_to_empty|slice_start_out_of_bounds": "empty tensors are not supported",
    "resize.*(cubic|antialias|tf_crop)": "expected .*(linear|half_pixel)",
    "resize_.*(downsample_scales_linear|symmetric|linear_pytorch)": "to exact sizes|found 'pytorch_half_pixel'",
    "scatternd_(add|batched_token_add|m)": "constant indices and no reduction",
}


@pytest.fixture(scope="module")
def cases():
    """By operation. Importing a module generates its cases, and all of them together take too long."""
    wanted = {op.lower() for op in CLAIMED} | {"batchnorm"}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(generators.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{generators.__name__}.{module.name}")
    found = defaultdict(list)
    for case in generators._NodeTestCases:  # noqa: SLF001
        inputs, outputs = case.data_sets[0]
        is_tensors = all(isinstance(each, np.ndarray | np.generic) for each in (*inputs, *outputs))
        if "expanded" not in case.name and is_tensors and inputs[0].size:
            (node,) = case.model.graph.node
            if node.op_type == "Einsum":  # its cases are in float64
                for each in (*case.model.graph.input, *case.model.graph.output):
                    each.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
                case.data_sets[0] = inputs, _ = [[*map(np.float32, each)] for each in (inputs, outputs)]
            if inputs[0].dtype == np.float32 or node.op_type.startswith("QLinear"):
                found[node.op_type].append(case)
    return found


def fitting(values):
    """The scale and zero point of uint8 codes that cover the finite values, and zero."""
    finite = np.append(values[np.isfinite(values)], 0).astype(np.float64)
    scale = np.float32((np.ptp(finite) or 1) / 255)
    return scale, np.uint8(round(-finite.min() / scale))


def rounded(values):
    scale, zero_point = fitting(values)
    return np.asarray((np.clip(np.rint(values / scale) + zero_point, 0, 255) - zero_point) * scale, np.float32)


def arrays_of(case):
    """Its inputs by name, the names of those that are data, and of the weights."""
    (node,), graph = case.model.graph.node, case.model.graph
    arrays = {each.name: np.asarray(array) for each, array in zip(graph.input, case.data_sets[0][0], strict=True)}
    floats = [name for name, array in arrays.items() if array.dtype == np.float32]
    data = floats if node.op_type in ALL_DATA else node.input[:1]
    return arrays, list(data), node.input[1:2] if node.op_type in WEIGHTED else []


def opset_of(case):
    """One that has Q and DQ, and that ONNX Runtime can calibrate in, unless the case needs a newer one."""
    model = copy.deepcopy(case.model)
    model.opset_import[0].version = min(max(model.opset_import[0].version, 10), RUNNABLE_OPSET)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        model = case.model
    return model.opset_import[0].version


def wrapped(case, results=None):
    """The case's node in a model. With `results`, it has Q and DQ around it, that fit those and its inputs."""
    (arrays, data, weights), net, graph = arrays_of(case), Net(opset_of(case)), case.model.graph
    node, names = copy.deepcopy(graph.node[0]), {}
    outputs = graph.output[: 1 if node.op_type in TRAINING_RESULTS else None]
    for name, array in arrays.items():
        names[name] = net.input(name, array.shape, array.dtype) if name in data else net.constant(array)
        if results and name in {*data, *weights} and array.dtype == np.float32:
            names[name] = net.qdq(names[name], *fitting(array))
    node.input[:] = [names.get(name, "") for name in node.input]
    net.nodes.append(node)
    for name in (each.name for each in outputs if results and results[each.name].dtype == np.float32):
        node.output[list(node.output).index(name)] = f"{name}/exact"
        net.qdq(f"{name}/exact", *fitting(results[name]), name=name)
    model = net.model()
    model.graph.output.extend(outputs)
    return model


def evaluate(model, inputs):
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(model).run(None, inputs)
    return {each.name: np.asarray(result) for each, result in zip(model.graph.output, results, strict=True)}


def check_rewrites(case):
    """In floats, the simplified model gives the results that come with the case."""
    arrays, data, _ = arrays_of(case)
    source = OnnxModel(wrapped(case), case.name)
    if [node.op_type for node in source.nodes] != [case.model.graph.node[0].op_type] or len(
        source.model.graph.initializers
    ) > 1:
        found = evaluate(ir.to_proto(source.model), {name: arrays[name] for name in data})
        for result, expected in zip(found.values(), case.data_sets[0][1], strict=False):
            np.testing.assert_allclose(result, expected, 1e-3, 1e-5, err_msg=case.name)


def check_import(case, folder):
    """Raises NpusealError if it is refused."""
    arrays, data, weights = arrays_of(case)
    arrays |= {name: rounded(arrays[name]) for name in (*data, *weights) if arrays[name].dtype == np.float32}
    expected = evaluate(case.model, arrays)
    onnx.save(wrapped(case, expected), path := folder / "model.onnx")
    imported = import_model(path, "m", accept=ACCEPTED)
    if is_rounded_within := any("had no scale" in note for note in imported.notes):
        np.savez(folder / "data.npz", **{name: np.atleast_1d(arrays[name])[None] for name in data})
        imported = import_model(path, "m", calibrate=folder / "data.npz", method="minmax", accept=ACCEPTED)
    graph = imported.graph
    codes = {
        x.name: (x.quantise(arrays[x.name]) if arrays[x.name].dtype == np.float32 else arrays[x.name]).reshape(x.shape)
        for x in graph.select(graph.inputs)
    }
    assert list(graph.outputs) == [each.name for each in onnx.load(path).graph.output], case.name
    for name, found in Oracle(graph)(codes).items():
        y, wanted = graph.by_name[name], np.atleast_1d(expected[name])
        assert found.shape == wanted.shape, case.name
        errors = (y.dequantise(found) - wanted) / y.scales[0] if wanted.dtype == np.float32 else found - 1.0 * wanted
        bound = CODES_IF_ROUNDED_WITHIN if is_rounded_within else CODES_IF_ROUNDED_ONCE if y.scales else 0
        assert np.abs(errors[np.isfinite(wanted)]).max() <= bound, case.name


@pytest.mark.parametrize("op", CLAIMED)
def test_each_case_is_right_or_is_refused_with_its_reason(cases, op, tmp_path):
    taken = []
    for case in cases[op]:
        reason = next((reason for names, reason in REFUSALS.items() if re.search(names, case.name)), None)
        try:
            check_import(case, tmp_path)
        except NpusealError as refusal:
            if not (reason and re.search(reason, refusal.message)):
                raise AssertionError(case.name) from refusal
        else:
            taken.append(case)
            check_rewrites(case)
    assert taken
