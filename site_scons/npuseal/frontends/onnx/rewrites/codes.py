"""Whatever works on codes becomes an operation on real numbers, between a DQ and a Q."""

import numpy as np
from onnx import NodeProto, TensorProto

from npuseal.frontends.onnx.editor import Editor
from npuseal.frontends.onnx.nodes import DEQUANTISE, MOVES, QUANTISE, attributes_of, input_at, kind, label

CODES = {"uint8", "int8"}
# Each operator's plain form, where its operands' (codes, scale, zero point) begin, and where its result's scale is.
QLINEAR: dict[str, tuple[str, tuple[int, ...], int]] = {
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    "com.microsoft.QGemm": ("Gemm", (0, 3), 7),
    "com.microsoft.QLinearConcat": ("Concat", (), 0),
    **{f"com.microsoft.QLinear{op}": (op, (0, 3), 6) for op in ("Add", "Mul")},
    **{
        f"com.microsoft.QLinear{op}": (op, (0,), 3)
        for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
    },
}
BIAS_PLACES = {"Conv": 8, "Gemm": 6}


def as_qdq(editor: Editor, node: NodeProto) -> bool:
    (op, starts, result), attributes = QLINEAR[kind(node)], attributes_of(node)
    if attributes.pop("channels_last", 0) or (attributes.pop("opset", 13) < 13 and attributes.get("axis", -1) != -1):
        return False
    starts = starts or tuple(range(2, len(node.input), 3))
    axis = 0 if op == "Conv" or attributes.get("transB") else 1  # of the weights' channels
    inputs = [editor.add(DEQUANTISE, *(input_at(node, start + n) for n in range(3)), axis=axis) for start in starts]
    if op in BIAS_PLACES and (bias := input_at(node, BIAS_PLACES[op])):
        inputs.append(editor.add(DEQUANTISE, bias, editor.add("Mul", node.input[1], node.input[4]), axis=0))
    if not (scale := input_at(node, result)):  # a QGemm may give floats
        return editor.replace(node, op, *inputs, **attributes)
    zero_point = input_at(node, result + 1) or np.zeros((), editor.dtype(node.input[starts[0]]))
    editor.add(QUANTISE, editor.add(op, *inputs, name=label(node), **attributes), scale, zero_point, out=node.output[0])
    return True


def requantise(editor: Editor, node: NodeProto) -> bool:
    """A DQ straight into a Q gets a node between them."""
    if editor.producer(node.input[0], DEQUANTISE) is None:
        return False
    return editor.replace(node, QUANTISE, editor.add("Identity", node.input[0]), *node.input[1:], **attributes_of(node))


def cast(editor: Editor, node: NodeProto) -> bool:
    """To its own type it does nothing, and from bytes to floats it is a DQ with a scale of 1."""
    source, result = editor.dtype(node.input[0]), editor.dtype(node.output[0])
    if source == result:
        return editor.replace(node, "Identity", node.input[0])
    if source in CODES and attributes_of(node)["to"] == TensorProto.FLOAT:
        return editor.replace(node, DEQUANTISE, node.input[0], np.ones((), np.float32), np.zeros((), source))
    return False


def move_constant_codes(editor: Editor, node: NodeProto) -> bool:
    """Weights that are rearranged after their DQ are rearranged before it, and so once."""
    dequantise = editor.producer(node.input[0], DEQUANTISE)
    given = [*filter(None, node.input[1:]), *(filter(None, dequantise.input) if dequantise else ())]
    if dequantise is None or len(node.output) > 1 or not all(name in editor.constants for name in given):
        return False
    attributes, rank = attributes_of(node), editor.constants[dequantise.input[0]].ndim
    axis = attributes_of(dequantise).get("axis", 1) % max(rank, 1)
    if editor.constants[dequantise.input[1]].size > 1 and kind(node) != "Identity":
        if kind(node) != "Transpose":
            return False
        axis = list(attributes.get("perm", range(rank - 1, -1, -1))).index(axis)
    moved = editor.add(node.op_type, dequantise.input[0], *node.input[1:], **attributes)
    return editor.replace(node, DEQUANTISE, moved, *dequantise.input[1:], axis=axis)


def move_reals(editor: Editor, node: NodeProto) -> bool:
    """A node that rearranges codes gets the DQ and Q that they have elsewhere."""
    if editor.dtype(node.input[0]) not in CODES or (len(node.output) > 1 and kind(node) != "Split"):
        return False
    data = list(node.input if kind(node) == "Concat" else node.input[:1])
    found = [_quantisation(editor, name) for name in data]
    if not (quantisation := next(filter(None, found), None)):
        return False
    values = [[editor.constants[name].item() for name in each] for each in filter(None, found)]
    if any(each != values[0] for each in values):
        return False
    inputs = [editor.add(DEQUANTISE, name, *quantisation) for name in data] + list(node.input[len(data) :])
    if kind(node) == "Pad":  # its filling is a code too, 0 by default
        filling = input_at(node, 2) or np.zeros((), editor.dtype(data[0]))
        inputs[2:3] = [editor.reals(editor.add(DEQUANTISE, filling, *quantisation))]
    results = [editor.name(f"{name}/real") for name in node.output]
    editor.add(node.op_type, *inputs, out=results, name=label(node), **attributes_of(node))
    for real, name in zip(results, node.output, strict=True):
        editor.add(QUANTISE, real, *quantisation, out=name)
    return True


def _quantisation(editor: Editor, codes: str) -> list[str]:
    """The one scale and zero point that the Q before some codes, or else the first DQ after them, gives them."""
    if (node := editor.producer(codes, QUANTISE)) is not None:
        return _constant_pair(editor, node, codes)
    names = {codes}
    for node in editor.model.graph.node if codes not in editor.constants else ():
        if names.isdisjoint(node.input[:1]):
            continue
        if kind(node) == "Cast" and attributes_of(node)["to"] == TensorProto.FLOAT:
            return [editor.constant(np.ones((), np.float32)), editor.constant(np.zeros((), editor.dtype(codes)))]
        if kind(node) == DEQUANTISE or kind(node) in QLINEAR:
            return _constant_pair(editor, node, codes)
        names.update(node.output if kind(node) in {*MOVES, "Cast", "Pad"} else ())
    return []


def _constant_pair(editor: Editor, node: NodeProto, codes: str) -> list[str]:
    names = [input_at(node, 1), input_at(node, 2) or editor.constant(np.zeros((), editor.dtype(codes)))]
    is_plain = all(name in editor.constants and editor.constants[name].size == 1 for name in names)
    return names if is_plain and editor.dtype(names[1]) == editor.dtype(codes) else []
