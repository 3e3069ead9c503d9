"""Make a valid graph of one whose inputs and computed tensors all have encodings.

Each node gets one type, its constants get codes of that type, and its bias gets the scale of its sums.
"""

from collections.abc import Mapping

import numpy as np

from npuseal.errors import RefusedError
from npuseal.graph.model import Encoding, Graph, Node, Tensor
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.activations import Activation, Clip, Requantize
from npuseal.graph.ops.layout import Reshape
from npuseal.graph.passes import run_passes
from npuseal.graph.passes.rewriter import Rewriter
from npuseal.quantise.encodings import encoded, fitting
from npuseal.quantise.floats import with_clamps
from npuseal.quantise.ranges import MASK_ADVICE, UNBOUNDED
from npuseal.quantise.state import with_matching_state

LARGEST_BIAS = 2**30  # in codes, which leaves room for the sums
FINEST_ACTIVATED = Encoding(dtype="int16", position=15)  # the vendor's activations are wrong on anything finer


def finish(graph: Graph, narrow: Mapping[str, Encoding] | None = None) -> tuple[Graph, list[str]]:
    """Legalise it, and run the passes."""
    graph, notes = legalise(graph, narrow)
    return run_passes(with_matching_state(graph)), notes


def legalise(graph: Graph, narrow: Mapping[str, Encoding] | None = None) -> tuple[Graph, list[str]]:
    """Also returns a note on each kind of change to what the model had quantised.

    `narrow` has the encoding that a wide tensor gets for a node that computes in 8 bits.
    """
    graph = with_clamps(graph, bits=16)
    affine = [x for x in graph.tensors if x.dtype == "int16" and x.scales and not x.is_constant]
    graph = graph.with_tensors(encoded(x, fitting(x.span[0], x.span[1], "int16")) for x in affine)
    activated = (graph.by_name[node.inputs[0]] for node in graph.nodes if isinstance(operation_of(node), Activation))
    graph = graph.with_tensors(encoded(x, FINEST_ACTIVATED) for x in activated if _is_too_fine(x))
    legaliser = _Legaliser(graph, narrow or {})
    legaliser.notes += ["16-bit tensors become fixed-point, with a power of two for a scale"] * bool(affine)
    for node in graph.nodes:
        legaliser.add(node)
    return legaliser.rewriter.finish(), list(dict.fromkeys(legaliser.notes))


def channel_axis(graph: Graph, node: Node) -> int | None:
    """Where a node's second input may have a scale for each output channel, if anywhere."""
    weights = graph.by_name[node.inputs[1]] if len(node.inputs) > 1 else None
    if node.op == "MatMul":
        return 1 if weights and weights.is_constant and len(weights.shape) == 2 else None
    if node.op == "ConvTranspose":
        return 1 if node.attributes["group"] == 1 else None
    return {"Conv": 0, "Gemm": 1 - node.attributes.get("transB", 0)}.get(node.op)


class _Legaliser:
    def __init__(self, graph: Graph, narrow: Mapping[str, Encoding]) -> None:
        self.graph, self.narrow, self.rewriter = graph, narrow, Rewriter(graph)
        self.notes: list[str] = []
        self._converted: dict[tuple[str, Encoding], Tensor] = {}

    def add(self, node: Node) -> None:
        operation, given, y = operation_of(node), self.graph.select(node.inputs), self.graph.by_name[node.outputs[0]]
        if isinstance(operation, Reshape | Requantize) and given[0].encoding != y.encoding:
            x = given[0] if given[0].shape == y.shape else self._defined(given[0], "reshaped", shape=y.shape)
            if x is not given[0]:
                self.rewriter.add(operation, node.inputs, [x.name])
            # The vendor drops a plain copy within one type, and its change of scale with it.
            self.rewriter.add(Clip() if x.dtype == y.dtype else Requantize(), [x.name], node.outputs, node.name)
            return
        dtype, inputs = y.dtype, list[Tensor]()
        if y.is_index:
            dtype = given[0].dtype if given[0].dtype != "int16" else "float16"
        elif operation.converts(given[0], y):
            dtype = given[0].dtype
        for index, x in enumerate(given):
            if index >= operation.first_bias:
                inputs.append(self._bias(node, x, *inputs) if operation.has_weights else self._floats(x))
            elif x.is_constant:
                inputs.append(self._constant(node, x, dtype, inputs))
            else:
                inputs.append(self._variable(x, dtype, is_activated=isinstance(operation, Activation)))
        self.rewriter.add(operation, [each.name for each in inputs], node.outputs, node.name)

    def _variable(self, x: Tensor, dtype: str, *, is_activated: bool) -> Tensor:
        if x.dtype == dtype:
            return x
        chosen = self.narrow.get(x.name) if x.bits == 16 else None
        encoding = chosen if chosen and chosen.dtype == dtype else _nearest(x, dtype)
        key = x.name, FINEST_ACTIVATED if is_activated and _is_too_fine(encoding) else encoding
        if key not in self._converted:
            self._converted[key] = self._defined(encoded(x, key[1]), dtype)
            self.rewriter.add(Requantize(), [x.name], [self._converted[key].name])
        return self._converted[key]

    def _constant(self, node: Node, x: Tensor, dtype: str, before: list[Tensor]) -> Tensor:
        reals, is_second = x.dequantise(x.codes), len(before) == 1
        if not (largest := np.abs(reals).max()) < UNBOUNDED:
            raise RefusedError(f"the constant {x.name!r} of {node.op} {node.name!r} reaches {largest:g}", MASK_ADVICE)
        if x.axis is not None and is_second and x.axis == channel_axis(self.graph, node) and dtype in {"uint8", "int8"}:
            return x if x.dtype == "int8" else self._narrowed(x)
        if x.axis is None and x.dtype == dtype and (dtype != "int16" or not x.scales):
            return x
        if x.axis is None and {x.dtype, dtype} == {"uint8", "int8"}:
            self.notes.append(f"{x.dtype} weights are stored as {dtype}, with the same real values")
            return self._defined(encoded(x, _nearest(x, dtype)), dtype)
        self.notes += [f"{x.dtype} constants are rounded again, to {dtype} with one scale"] * (not x.is_float)
        least_scale = 0.0
        if is_second and operation_of(node).has_weights and node.inputs[2:] and not before[0].is_float:
            bias = self.graph.by_name[node.inputs[2]]
            least_scale = np.abs(bias.dequantise(bias.codes)).max() / before[0].scale / LARGEST_BIAS
        return self._defined(encoded(x, fitting(reals.min(), reals.max(), dtype, least_scale)), dtype)

    def _narrowed(self, weights: Tensor) -> Tensor:
        rows = np.moveaxis(weights.codes, weights.axis or 0, 0).reshape(len(weights.scales), -1)
        growth = np.maximum(np.maximum(rows.max(1) / 127, rows.min(1) / -128), 1)
        self.notes.append("per-channel weights that int8 cannot hold without zero points are rounded again")
        narrow = Encoding(dtype="int8", scales=(growth * weights.scales).tolist(), axis=weights.axis)
        return self._defined(encoded(weights, narrow), "int8")

    def _bias(self, node: Node, bias: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        """In the scale that the chip's sums have, however the model stores it."""
        if x.is_float:
            return self._floats(bias)
        scales = np.float32(x.scale) * np.array(weights.scales or [weights.scale], np.float32)
        is_alike = (bias.dtype, bias.zero_point, len(bias.scales)) == ("int32", 0, len(scales))
        if is_alike and x.scales and np.allclose(bias.scales, scales, 1e-6, 0):
            return bias
        reals = bias.dequantise(bias.codes)
        if not (largest := np.abs(reals / scales).max()) < 2**31:
            found = f"in the scale of the sums its bias reaches {largest:.3g}, more than int32 holds"
            raise RefusedError(
                f"{node.op} {node.name!r}: {found}", "Quantise the model again, or give its float original."
            )
        is_changed = not bias.is_float and reals.any()
        self.notes += ["biases are rounded to the scale of the sums that they are added to"] * bool(is_changed)
        encoding = Encoding(dtype="int32", scales=scales.tolist(), axis=None if weights.axis is None else 0)
        if x.position is not None:
            encoding = Encoding(dtype="int32", position=x.position + (weights.position or 0))
        return self._defined(encoded(bias, encoding), "int32")

    def _floats(self, constant: Tensor) -> Tensor:
        return (
            constant
            if constant.dtype == "float32"
            else self._defined(encoded(constant, Encoding(dtype="float32")), "float32")
        )

    def _defined(self, like: Tensor, suffix: str, **changes: object) -> Tensor:
        return self.rewriter.tensors[self.rewriter.define(like, suffix, **changes)]


def _is_too_fine(encoding: Encoding) -> bool:
    return encoding.dtype == "int16" and encoding.scale < FINEST_ACTIVATED.scale


def _nearest(x: Tensor, dtype: str) -> Encoding:
    """The encoding of another type that loses least. Between int8 and uint8, every code moves by 128."""
    if {x.dtype, dtype} == {"uint8", "int8"}:
        return Encoding(dtype=dtype, scales=x.scales, zero_point=x.zero_point + (128 if dtype == "uint8" else -128))
    return fitting(x.span[0], x.span[1], dtype)
