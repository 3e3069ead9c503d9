"""The next version of a model, written node by node. Each node's shape is known, and its constants folded, at once."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TypeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from npuseal.errors import InputError
from npuseal.frontends.onnx.nodes import DEQUANTISE, constant_reals, kind, label, reads_of
from npuseal.graph.model import Array, Shape, UniqueNames

MAX_FOLDED = 1 << 26  # values in one result
MAX_NODES = 200_000  # a long sequence through a recurrent layer becomes many
NEVER_FOLDED = {DEQUANTISE, "If", "Loop", "Scan", "Bernoulli", "Multinomial", "Dropout"}

Operand = str | Array
# It writes other nodes in the place of the one that it is given, and returns True; or it returns False.
Rewrite = Callable[["Editor", NodeProto], bool]


class Editor:
    """`rewrites` are tried on every node, those that they write too. No tensor in `kept` is merged away."""

    def __init__(
        self, model: ModelProto, rewrites: Mapping[str, Sequence[Rewrite]] | None = None, kept: Collection[str] = ()
    ) -> None:
        graph = model.graph
        self.model, self.rewrites = model, rewrites or {}
        self.opsets = {each.domain: each.version for each in model.opset_import}
        self.constants: dict[str, Array] = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self.types: dict[str, TypeProto] = {each.name: each.type for each in graph.input}
        self.folded: list[NodeProto] = []  # without their inputs and attributes
        self.producers: dict[str, NodeProto] = {}
        self.uses = Counter(name for node in graph.node for name in reads_of(node))
        self.uses.update([*kept, *(each.name for each in graph.output)])
        self._declared = {each.name: each.type for each in (*graph.value_info, *graph.output)}
        self._nodes: dict[int, NodeProto] = {}  # by identity, in order
        self._names = UniqueNames({*self.constants, *self.types, *(n for node in graph.node for n in node.output)})
        self._stem = ""  # what new tensors are named after

    def shape(self, name: str) -> Shape | None:
        """None unless every size is fixed."""
        if name in self.constants:
            return self.constants[name].shape
        if name not in self.types or not self.types[name].tensor_type.HasField("shape"):
            return None
        sizes = tuple(size.dim_value for size in self.types[name].tensor_type.shape.dim)
        return sizes if min(sizes, default=1) > 0 else None

    def dtype(self, name: str) -> str:
        if name in self.constants:
            return str(self.constants[name].dtype.name)
        with contextlib.suppress(KeyError):
            return str(helper.tensor_dtype_to_np_dtype(self.types[name].tensor_type.elem_type).name)
        return "an unknown type"

    def reals(self, name: str) -> Array | None:
        """The values of a constant, which may be the result of a DQ."""
        return constant_reals(self.constants, self.producers, name)

    def producer(self, name: str, *kinds: str) -> NodeProto | None:
        node = self.producers.get(name)
        return node if node is not None and kind(node) in kinds else None

    def sole_producer(self, name: str, *kinds: str) -> NodeProto | None:
        """If nothing but the node in hand needs its result, so that the two may become one."""
        return self.producer(name, *kinds) if self.uses[name] == 1 else None

    def remove(self, node: NodeProto) -> None:
        del self._nodes[id(node)]
        for name in node.output:
            self.producers.pop(name, None)

    def name(self, wanted: str) -> str:
        return self._names(wanted)

    def constant(self, array: Array, wanted: str = "") -> str:
        self.constants[name := self.name(wanted or f"{self._stem}/constant")] = array
        return name

    def add(self, op: str, *inputs: Operand, out: str | Sequence[str] = "", name: str = "", **attributes: Any) -> str:  # noqa: ANN401
        """Write a node, and return its first output. An array among `inputs` becomes a constant."""
        names = [each if isinstance(each, str) else self.constant(np.asarray(each)) for each in inputs]
        outputs = [out or self.name(f"{self._stem}/{op}")] if isinstance(out, str) else list(out)
        self._write(helper.make_node(op, names, outputs, name or outputs[0], **attributes))
        return outputs[0]

    def replace(self, node: NodeProto, op: str, *inputs: Operand, **attributes: Any) -> bool:  # noqa: ANN401
        """Write the node that gives the results of `node`, under its name."""
        self.add(op, *inputs, out=list(node.output), name=label(node), **attributes)
        return True

    def reshape(self, name: str, shape: Sequence[int], out: str = "") -> str:
        if not out and self.shape(name) == tuple(shape):
            return name
        return self.add("Reshape", name, np.array(shape, np.int64), out=out)

    def slice(self, name: str, axis: int, start: int, stop: int, step: int = 1) -> str:
        return self.add("Slice", name, *(np.array([each], np.int64) for each in (start, stop, axis, step)))

    def write(self, node: NodeProto) -> None:
        """One of the old model's nodes."""
        self._stem = label(node)
        self._write(node)

    def finish(self, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> ModelProto:
        """By default it has the old model's ends."""
        old, nodes = self.model.graph, list(self._nodes.values())
        inputs, outputs = inputs or [x.name for x in old.input], outputs or [y.name for y in old.output]
        ends = {*inputs, *outputs}
        used = ends | {name for node in nodes for name in reads_of(node)}
        inner = [name for node in nodes for name in node.output if name in self.types and name not in ends]
        graph = helper.make_graph(
            nodes,
            old.name or "main",
            [helper.make_value_info(name, self.types[name]) for name in inputs],
            [helper.make_value_info(name, self._type(name) or self._declared[name]) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in used],
            value_info=[helper.make_value_info(name, self.types[name]) for name in inner],
        )
        labels = UniqueNames(set())  # ONNX Runtime wants no name twice. The node that stands for the old one is first.
        for node in graph.node:
            node.name = node.name and labels(node.name)
        kept = {"opset_imports": list(self.model.opset_import), "ir_version": max(self.model.ir_version, 9)}
        model = helper.make_model(graph, functions=self.model.functions, **kept)
        model.metadata_props.extend(self.model.metadata_props)
        return model

    def _write(self, node: NodeProto) -> None:
        if len(self._nodes) > MAX_NODES:
            raise InputError(f"written out, the model has more than the limit of {MAX_NODES:,} nodes")
        self._infer(node)
        if self._fold(node) or any(rewrite(self, node) for rewrite in self.rewrites.get(kind(node), ())):
            return
        self._nodes[id(node)] = node
        self.producers |= dict.fromkeys(filter(None, node.output), node)

    def _type(self, name: str) -> TypeProto | None:
        if (array := self.constants.get(name)) is None:
            return self.types.get(name)
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    def _infer(self, node: NodeProto) -> None:
        """Where ONNX cannot tell, as for another domain's node, the model's own word stands."""
        inferred: dict[str, TypeProto] = {}
        types = {name: found for name in node.input if (found := self._type(name))}
        if onnx.defs.has(node.op_type, node.domain) and types.keys() >= set(filter(None, node.input)):
            schema = onnx.defs.get_schema(node.op_type, self.opsets[node.domain], node.domain)
            settings = (name for name in types if name in self.constants and self.constants[name].size <= 64)
            values = {name: numpy_helper.from_array(self.constants[name]) for name in settings}
            with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
                inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, values)
        for name in filter(None, node.output):
            if name in inferred:
                self.types[name] = inferred[name]
            if self.shape(name) is None and name in self._declared and not inferred:
                self.types[name] = self._declared[name]

    def _fold(self, node: NodeProto) -> bool:
        feeds = {name: self.constants.get(name) for name in filter(None, node.input)}
        if kind(node) in {"Shape", "Size"} and (shape := self.shape(node.input[0])) is not None:
            feeds = {node.input[0]: np.broadcast_to(np.float32(0), shape)}
        is_small = all(math.prod(self.shape(name) or ()) <= MAX_FOLDED for name in node.output)
        is_pure = not node.domain and node.op_type not in NEVER_FOLDED and not node.op_type.startswith("Random")
        if not (is_small and is_pure) or any(each is None for each in feeds.values()):
            return False
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(node, opsets={"": self.opsets[""]}).run(None, feeds)
        if not all(isinstance(each, np.ndarray | np.generic) for each in results):  # a sequence
            return False
        self.constants |= {name: np.asarray(each) for name, each in zip(node.output, results, strict=False)}
        self.folded.append(NodeProto(op_type=node.op_type, name=label(node)))
        return True
