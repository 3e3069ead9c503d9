"""A model in NHWC has a Transpose on each side of every convolution and pool. These remove all that need not be."""

from collections.abc import Mapping

import numpy as np

from npuseal.graph.model import Graph, Node, Shape, Tensor
from npuseal.graph.ops import operation_of
from npuseal.graph.ops.base import Operation
from npuseal.graph.ops.layout import Reshape, Transpose
from npuseal.graph.passes.rewriter import Rewriter


def plain_permutation(tensors: Mapping[str, Tensor], node: Node | None) -> Shape | None:
    """Of a Transpose that keeps its codes."""
    if node is None or node.op != "Transpose":
        return None
    x, y = tensors[node.inputs[0]], tensors[node.outputs[0]]
    return Transpose(**node.attributes).order(len(x.shape)) if x.encoding == y.encoding else None


def moves_data(shape: Shape, perm: Shape) -> bool:
    order = [axis for axis in perm if shape[axis] > 1]
    return order != sorted(order)


def cancel_transposes(graph: Graph) -> Graph:
    """Move Transposes down, past the nodes that do not mind, until they meet and cancel.

    Moving one past a node with other operands puts a Transpose on each of those, which may or may not pay.
    So both are tried, and the graph with the fewest is kept.
    """
    if not _count(graph):
        return graph
    return min((graph, *(_Sinker(graph, is_eager=each).run() for each in (False, True))), key=_count)


def _count(graph: Graph) -> int:
    return sum(node.op == "Transpose" for node in graph.nodes)


def _inverse(perm: Shape) -> Shape:
    return tuple(perm.index(axis) for axis in range(len(perm)))


class _Sinker:
    def __init__(self, graph: Graph, *, is_eager: bool) -> None:
        self.rewriter, self.is_eager = Rewriter(graph), is_eager
        self.tensors = self.rewriter.tensors
        self.made: dict[tuple[str, Shape], str] = {}  # by what is transposed, and how

    def run(self) -> Graph:
        for node in self.rewriter.graph.nodes:
            if (perm := plain_permutation(self.tensors, node)) is not None:
                self.transpose(node, perm)
            elif not self.move_up(node):
                self.rewriter.keep(node)
        return self.rewriter.finish()

    def origin(self, name: str, perm: Shape) -> tuple[str, Shape]:
        """The same Transpose, of what any Transpose before it reads."""
        earlier = self.rewriter.producer(name, "Transpose")
        if earlier and (first := plain_permutation(self.tensors, earlier)):
            return earlier.inputs[0], tuple(first[axis] for axis in perm)
        return name, perm

    def existing(self, source: str, perm: Shape) -> str | None:
        return source if list(perm) == sorted(perm) else self.made.get((source, perm))

    def transpose(self, node: Node, perm: Shape) -> None:
        source, perm = self.origin(node.inputs[0], perm)
        same = self.existing(source, perm)
        if not (same and self.rewriter.merge(node.outputs[0], same)):
            self.emit(source, perm, node.outputs[0], node.name)

    def emit(self, source: str, perm: Shape, result: str, name: str | None = None) -> None:
        self.rewriter.add(Transpose(perm=perm), [source], [result], name)
        self.made[source, perm] = result

    def move_up(self, node: Node) -> bool:
        """Put a node before the Transpose that it reads from, if it can go there."""
        inputs, outputs = self.rewriter.graph.select(node.inputs), self.rewriter.graph.select(node.outputs)
        perms = (plain_permutation(self.tensors, self.rewriter.producer(x.name, "Transpose")) for x in inputs)
        perm = next((each for each in perms if each and len(each) == len(outputs[0].shape)), None)
        operation: Operation | None = operation_of(node).before_transpose(perm) if perm else None
        if perm is None or operation is None:
            return False
        back = _inverse(perm)
        if not (self.is_eager or all(self.is_free(each, back) for each in inputs)):
            return False
        results = [self.rewriter.define(y, "permuted", shape=tuple(y.shape[axis] for axis in back)) for y in outputs]
        self.rewriter.add(operation, [self.transposed(each, back) for each in inputs], results, node.name)
        for result, output in zip(results, outputs, strict=True):
            self.emit(result, perm, output.name)
        return True

    def is_free(self, tensor: Tensor, perm: Shape) -> bool:
        if tensor.is_constant or not moves_data(_with_rank(tensor.shape, len(perm)), perm):
            return True
        return len(tensor.shape) == len(perm) and self.existing(*self.origin(tensor.name, perm)) is not None

    def transposed(self, tensor: Tensor, perm: Shape) -> str:
        full, name = _with_rank(tensor.shape, len(perm)), tensor.name
        if tensor.is_constant:
            return self.rewriter.define(tensor.holding(tensor.codes.reshape(full).transpose(perm)), "permuted")
        if tensor.shape != full:
            name = self.rewriter.define(tensor, "expanded", shape=full)
            self.rewriter.add(Reshape.to(full), [tensor.name], [name])
        source, whole = self.origin(name, perm)
        if (result := self.existing(source, whole)) is None:
            result = self.rewriter.define(tensor, "permuted", shape=tuple(full[axis] for axis in perm))
            self.emit(source, whole, result)
        return result


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def fold_transposes_into_weights(graph: Graph) -> Graph:
    """Before a flattening and a Gemm, a Transpose only reorders the features. Reorder the weights instead."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if not (node.op == "Gemm" and _fold(rewriter, node)):
            rewriter.keep(node)
    return rewriter.finish()


def _fold(rewriter: Rewriter, gemm: Node) -> bool:
    flatten = rewriter.producer(gemm.inputs[0], "Reshape")
    transpose = flatten and rewriter.producer(flatten.inputs[0], "Transpose")
    if not transpose or not (perm := plain_permutation(rewriter.tensors, transpose)):
        return False
    x, rows, weights = (rewriter.tensors[name] for name in (transpose.inputs[0], *gemm.inputs[:2]))
    if perm[0] != 0 or rows.shape[0] != x.shape[0]:
        return False
    features = np.arange(rows.shape[1]).reshape(1, *x.shape[1:]).transpose(perm).ravel()
    codes = weights.codes.take(np.argsort(features), axis=gemm.attributes["transB"])
    flat, reordered = rewriter.define(rows, "permuted"), rewriter.define(weights.holding(codes), "permuted")
    rewriter.add(Reshape.to(rows.shape), [x.name], [flat])
    rewriter.add(operation_of(gemm), [flat, reordered, *gemm.inputs[2:]], gemm.outputs, gemm.name)
    return True
