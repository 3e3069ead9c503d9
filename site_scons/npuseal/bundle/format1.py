"""Bundles of format 1, which sealed no plan. This gives the plan that their binaries were built from.

It is frozen: it repeats the first release's lowering, and uses nothing of today's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npuseal.backend.plan import Plan, PlanTensor, Role, Step
from npuseal.backend.table import TableFacts
from npuseal.graph.model import Node, Shape, UniqueNames
from npuseal.graph.storage import StoredGraph, StoredTensor
from npuseal.schema import Bytes, M


def with_unique_names(graph: StoredGraph) -> StoredGraph:
    unique = UniqueNames()
    return graph.model_copy(update={"nodes": tuple(_changed(n, name=unique(n.name)) for n in graph.nodes)})


def tables(header: Bytes) -> TableFacts:
    return TableFacts(layout=1, has_cpu_table=b"_HAS_TABLE 1\n" in bytes(header))


def plan(graph: StoredGraph, weights: Bytes) -> Plan:
    """The graph must have been validated."""
    planner, tensors = _Planner(weights), {tensor.name: tensor for tensor in graph.tensors}
    for name in (*graph.inputs, *graph.outputs):
        planner.index(tensors[name], "input" if name in graph.inputs else "output")
    for node in graph.nodes:
        planner.lower(node, tensors[node.outputs[0]], *(tensors[name] for name in node.inputs))
    return Plan(tensors=tuple(planner.tensors), steps=tuple(planner.steps), weights=planner.weights)


def _changed(model: M, **changes: object) -> M:
    return model.model_copy(update=changes)


def _pair(values: Sequence[int]) -> Shape:
    return (*values[::-1], 1, 1)[:2]


def _tall(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (*shape[:2], 1, shape[2])


class _Planner:
    def __init__(self, weights: Bytes) -> None:
        self.weights, self.node = weights, ""
        self.tensors: list[PlanTensor] = []
        self.steps: list[Step] = []
        self.indexes: dict[tuple[str, Shape, int | None], int] = {}

    def lower(self, node: Node, y: StoredTensor, x: StoredTensor, *rest: StoredTensor) -> None:  # noqa: C901, PLR0912
        self.node, given, rank = node.name, node.attributes, len(y.shape)
        match node.op:
            case "Mul":
                self.add("Multiply", [x, *rest], [y])
            case "Softmax" | "Concat":
                count = {"count": 1 + len(rest)} if rest else {}
                self.add(node.op, [x, *rest], [y], axis=rank - 1 - given["axis"] % rank, **count)
            case "Reshape":
                self.reshape(x, y)
            case "Transpose":
                self.add("Transpose", [x], [y], perm=[rank - 1 - a for a in given["perm"][::-1] or range(rank)])
            case "Slice":
                axes = [axis % rank for axis in given["axes"] or range(len(given["starts"]))]
                cuts = dict(
                    zip(axes, map(slice, given["starts"], given["ends"], given["steps"] or [1] * rank), strict=True)
                )
                bounds = [cuts.get(axis, slice(None)).indices(size) for axis, size in enumerate(x.shape)][::-1]
                self.add(
                    "StridedSlice",
                    [x],
                    [y],
                    **dict(zip(("begin", "end", "stride"), zip(*bounds, strict=True), strict=True)),
                )
            case "Gemm":
                weights = rest[0] if given["transB"] else self.transposed(rest[0])
                self.add("FullyConnected", [x, weights, *rest[1:]], [y], units=y.shape[1])
            case "MatMul":
                self.matmul(y, x, *rest)
            case "GRUCell":
                gates = [
                    _changed(
                        t, shape=(t.shape[0] // 3, *t.shape[1:]), offset=(t.offset or 0) + i * t.load(None).nbytes // 3
                    )
                    for t in rest[1:]
                    for i in range(3)
                ]
                self.add(
                    "GRUCell", [x, rest[0], *gates], [y, self.temporary(y, y.shape)], units=y.shape[1], reset_after=1
                )
            case "Conv":
                weights, multiplier = _changed(rest[0], shape=_tall(rest[0].shape)), 0
                if given["group"] > 1:
                    multiplier, axis = weights.shape[0] // given["group"], None if weights.axis is None else 1
                    weights = _changed(weights, shape=(1, weights.shape[0], *weights.shape[2:]), axis=axis)
                self.window(
                    "Conv2d", given, y, x, weights, *rest[1:], dilation=_pair(given["dilations"]), multiplier=multiplier
                )
            case "MaxPool" | "AveragePool":
                skips_padding = any(given["pads"]) and not given.get("count_include_pad")
                kind = "MAX" if node.op == "MaxPool" else "AVG_ANDROID" if skips_padding else "AVG"
                self.window(f"Pool2d_{kind}", given, y, x, size=_pair(given["kernel_shape"]))
            case "GlobalAveragePool":
                self.window("Pool2d_AVG", {"pads": [], "strides": []}, y, x, size=_pair(x.shape[2:]))
            case _:
                self.add(node.op, [x, *rest], [y], **given)

    def matmul(self, y: StoredTensor, a: StoredTensor, b: StoredTensor) -> None:
        rows, product = a, y
        if len(a.shape) > len(b.shape):
            rows, product = (self.temporary(t, (int(np.prod(t.shape[:-1])), t.shape[-1])) for t in (a, y))
            self.reshape(a, rows)
        if b.offset is not None and len(b.shape) == 2:
            self.add("FullyConnected", [rows, self.transposed(b)], [product], units=b.shape[1])
        else:
            self.add("Matmul", [rows, b], [product])
        if rows is not a:
            self.reshape(product, y)

    def window(
        self, kernel: str, given: dict[str, Any], y: StoredTensor, x: StoredTensor, *rest: StoredTensor, **more: object
    ) -> None:
        pads = given["pads"] or [0] * 4
        pad = (pads[1], pads[3], pads[0], pads[2]) if len(pads) == 4 else (*pads, 0, 0)
        source, result = x, y
        if len(y.shape) == 3:
            source, result = (self.temporary(each, _tall(each.shape)) for each in (x, y))
            self.reshape(x, source)
        self.add(kernel, [source, *rest], [result], pad=pad, stride=_pair(given["strides"]), **more)
        if result is not y:
            self.reshape(result, y)

    def reshape(self, source: StoredTensor, result: StoredTensor) -> None:
        self.add("Reshape", [source], [result], size=result.shape[::-1])

    def add(
        self, kernel: str, inputs: Sequence[StoredTensor], outputs: Sequence[StoredTensor], **arguments: object
    ) -> None:
        reads, writes = (tuple(map(self.index, some)) for some in (inputs, outputs))
        self.steps.append(Step(node=self.node, kernel=kernel, inputs=reads, outputs=writes, arguments=arguments))

    def temporary(self, like: StoredTensor, shape: Shape) -> StoredTensor:
        tensor = _changed(like, name=f"\0{len(self.tensors)}", shape=shape, offset=None)
        self.index(tensor)
        return tensor

    def transposed(self, matrix: StoredTensor) -> StoredTensor:
        offset, codes = len(self.weights) + -len(self.weights) % 16, matrix.load(self.weights).codes
        self.weights = bytes(self.weights).ljust(offset, b"\0") + codes.T.tobytes()
        axis = None if matrix.axis is None else 1 - matrix.axis
        return matrix.model_copy(update={"shape": matrix.shape[::-1], "axis": axis, "offset": offset})

    def index(self, tensor: StoredTensor, role: Role | None = None) -> int:
        if (key := (tensor.name, tensor.shape, tensor.offset)) not in self.indexes:
            self.indexes[key] = len(self.tensors)
            name, role = (
                tensor.name * (tensor.name[0] != "\0"),
                role or ("transient" if tensor.offset is None else "constant"),
            )
            self.tensors.append(PlanTensor(**dict(_changed(tensor, name=name)), role=role))
        return self.indexes[key]
