"""The user's own file, unconverted, in its own runtime: LiteRT for TFLite, and ONNX Runtime for ONNX."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from npuseal.errors import InputError
from npuseal.frontends.models import ModelFile
from npuseal.frontends.onnx.convert import UNSIGNED_OFFSET, origin, stored_name
from npuseal.frontends.onnx.running import session_of
from npuseal.frontends.onnx.values import explaining, kind, shape_of
from npuseal.graph.model import Array, Arrays, Graph, Tensor
from npuseal.graph.state import stream_view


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
            session = session_of(model, {x: source.dtype(x) for x in inputs}, outputs)
        types = {x.name: x.type.removeprefix("tensor(").removesuffix(")").upper() for x in session.get_inputs()}
        dtypes = {x: onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, each)) for x, each in types.items()}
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
