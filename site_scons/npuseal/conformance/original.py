"""The user's own file, unconverted, in its own runtime: LiteRT for TFLite, and ONNX Runtime for ONNX."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

import npuseal.frontends.onnx  # noqa: F401 - it must come before ONNX Runtime, whose telemetry it turns off

# isort: split
import onnxruntime

from npuseal.errors import InputError
from npuseal.frontends.models import ModelFile
from npuseal.frontends.onnx.convert import UNSIGNED_OFFSET, origin, stored_name
from npuseal.frontends.onnx.values import explaining, kind, shape_of
from npuseal.graph.model import Array, Arrays, Graph, Tensor
from npuseal.graph.state import stream_view


def session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # Fused kernels round differently, from one processor to the next and wherever a model is cut.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # NumPy works between the runs
    options.log_severity_level = 4  # it raises what it would log
    return options


def as_reals(tensor: Tensor, values: Array) -> Array:
    """A model's floats or codes, as the real numbers of the graph's `tensor`."""
    if values.dtype.kind == "f":
        return values.astype(np.float64).reshape(tensor.shape)
    return tensor.dequantise(values.reshape(tensor.shape) - float(UNSIGNED_OFFSET * (values.dtype == np.uint16)))


def as_stored(tensor: Tensor, reals: Array, dtype: str) -> Array:
    """The reverse, for a value of the model that has the type `dtype`."""
    if dtype.startswith("float"):
        return reals.astype(dtype)
    return np.asarray(tensor.quantise(reals).astype(np.int64) + UNSIGNED_OFFSET * (dtype == "uint16"), dtype)


def _spellings(value: ir.Value) -> list[str]:
    """The names that a model may have for one tensor, the best first: its codes, itself, and an index as int32."""
    casts = (each.outputs[0] for each in value.consumers() if kind(each) == "Cast")
    return [stored_name(value), str(value.name), *(str(each.name) for each in casts if origin(each) is value)]


class Original:
    """Runs a model's file from the inputs of `graph`, whose tensors have the model's own names and encodings."""

    def __init__(self, file: ModelFile, graph: Graph) -> None:
        self.file, self.graph = file, graph
        if isinstance(model := file.original, onnx.ModelProto):
            self.runtime, inputs = "ONNX Runtime", {each.name for each in model.graph.input}
            names = inputs | {name for node in model.graph.node for name in node.output}
        else:
            self.runtime, inputs = "LiteRT", {each.name for each in model.inputs}
            names = {each.name for each in model.tensors}
        self.counterparts: dict[str, str] = {}  # what the file calls each tensor that it has too
        for name in (each.name for each in graph.tensors if not each.is_constant):
            own = [name] if name in inputs or name in graph.outputs else []
            if found := [each for each in (*own, *_spellings(file.source.value(name))) if each in names]:
                self.counterparts[name] = found[0]
        # LiteRT carries its own state.
        self._fed = [x for x in self.graph.inputs if self.runtime != "LiteRT" or x not in dict(self.graph.state)]

    def counterpart(self, name: str) -> str:
        """What the file calls a tensor that it must have too."""
        if name not in self.counterparts:
            raise InputError(
                f"{self.file.source.name}: {name!r} lies inside an operator, where {self.runtime} cannot show it",
                "Start and end the part at tensors of the file.",
            )
        return self.counterparts[name]

    def stream(self, frames: Iterable[Arrays], names: Collection[str]) -> Iterator[dict[str, Array]]:
        """For each frame of real inputs, yield the real tensors among `names` that the file has too.

        State that the frames leave out starts as zeros, and is carried.
        """
        source, tensors, theirs = self.file.source, self.graph.by_name, self.counterparts

        def stored(frame: Arrays) -> dict[str, Array]:
            return {
                theirs[x]: as_stored(tensors[x], frame[x], source.dtype(theirs[x])) for x in self._fed if x in frame
            }

        outputs = stream_view(self.graph).outputs
        shown = {name: self.counterpart(name) for name in names if name in theirs or name in outputs}
        for values in self.run([*map(self.counterpart, self._fed)], set(shown.values()), map(stored, frames)):
            yield {name: as_reals(tensors[name], values[each]) for name, each in shown.items()}

    def run(self, inputs: Sequence[str], wanted: Collection[str], frames: Iterable[Arrays]) -> Iterator[Arrays]:
        """The same in the file's own names and types."""
        source, model = self.file.source, self.file.original
        shaped = ({x: each.reshape(shape_of(source.value(x)) or ()) for x, each in frame.items()} for frame in frames)
        if isinstance(model, onnx.ModelProto):
            return self._run_onnx(model, inputs, wanted, shaped)
        from npuseal.frontends.tflite import litert

        tensors = {each.name: each for each in model.tensors}
        return litert.run(model, [tensors[x] for x in inputs], [tensors[name] for name in sorted(wanted)], shaped)

    def _run_onnx(
        self, model: onnx.ModelProto, inputs: Sequence[str], wanted: Collection[str], frames: Iterable[Arrays]
    ) -> Iterator[Arrays]:
        source, failure = self.file.source, f"{self.file.source.name}: ONNX Runtime cannot run it"
        state = {x: y for x, y in source.state.items() if x in inputs}
        outputs = sorted({*wanted, *state.values()}.difference(inputs))
        with explaining(failure):
            part = _cut(model, {x: source.dtype(x) for x in inputs}, outputs)
            session = onnxruntime.InferenceSession(
                part.SerializeToString(), session_options(), ["CPUExecutionProvider"]
            )
        dtypes = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in part.graph.input}
        # An input that no node of the graph reads may have any value.
        values = {x: np.full(shape_of(source.value(x)) or (), x not in state, dtype) for x, dtype in dtypes.items()}
        values |= {
            x: np.full_like(values[x], self.graph.by_name[x].zero_point) for x in state if x in self.graph.by_name
        }
        for frame in frames:
            values |= {x: each.astype(dtypes[x]) for x, each in frame.items()}
            with explaining(failure):
                results = dict(zip(outputs, session.run(outputs, values), strict=True))
            yield values | results
            values |= {x: results[y] for x, y in state.items()}


def _without_saturation(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> onnx.NodeProto:
    """On a processor without VNNI, ONNX Runtime's products of uint8 and int8 saturate. Those of two uint8s do not."""
    if node.op_type not in {"QLinearConv", "QLinearMatMul", "QGemm"} or not constants.keys() >= {*node.input[2:6]}:
        return node
    if [constants[name].data_type for name in node.input[2:4]] != [onnx.TensorProto.UINT8, onnx.TensorProto.INT8]:
        return node
    node = copy.deepcopy(node)
    for index in (3, 5):  # the weights and their zero point
        codes = onnx.numpy_helper.to_array(constants[node.input[index]]).view(np.uint8) ^ np.uint8(128)
        node.input[index] += "/npuseal.uint8"
        constants[node.input[index]] = onnx.numpy_helper.from_array(np.asarray(codes), node.input[index])
    return node


def _cut(model: onnx.ModelProto, inputs: Mapping[str, str], outputs: Sequence[str]) -> onnx.ModelProto:
    """Keep only the nodes that `outputs` need, as the rest may be impossible to run. `inputs` has their types."""

    def reads(node: onnx.NodeProto) -> list[str]:
        return [*node.input, *(name for each in node.attribute for inner in each.g.node for name in reads(inner))]

    needed, nodes, whole = {*inputs, *outputs}, [], model.graph
    for node in reversed(whole.node):
        if any(name in needed and name not in inputs for name in node.output):
            needed.update(reads(node))
            nodes.append(node)
    constants = {each.name: each for each in whole.initializer if each.name in needed}
    nodes = [_without_saturation(node, constants) for node in nodes]
    types = {x: onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for x, dtype in inputs.items()}
    types |= {x.name: x.type.tensor_type.elem_type for x in whole.input if x.name in needed and x.name not in constants}
    fed = [onnx.helper.make_tensor_value_info(x, dtype, None) for x, dtype in types.items()]
    graph = onnx.helper.make_graph(
        nodes[::-1], "part", fed, [onnx.ValueInfoProto(name=y) for y in outputs], [*constants.values()]
    )
    versions = {"opset_imports": model.opset_import, "ir_version": min(max(model.ir_version, 4), 11)}
    return onnx.helper.make_model(graph, functions=model.functions, **versions)
