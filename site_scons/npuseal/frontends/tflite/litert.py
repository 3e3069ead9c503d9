"""Run a TFLite file, or a part of it, on LiteRT's own kernels, and see any of its tensors.

LiteRT aborts on some odd files, so it runs in a child process.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from npuseal.errors import InputError
from npuseal.forking import in_child
from npuseal.frontends.onnx.values import explaining
from npuseal.frontends.tflite.model import Model, Operator, Tensor
from npuseal.graph.model import Array, Arrays

XNNPACK_ONLY = {"Convolution2DTransposeBias"}  # MediaPipe's own operator


def run(
    model: Model, inputs: Sequence[Tensor], wanted: Collection[Tensor], frames: Iterable[Arrays]
) -> Iterator[Arrays]:
    """Yield the tensors `wanted` by name, for each frame of one stream.

    A variable is given as real numbers, and as it was before the frame.
    """
    failure = f"{model.source}: LiteRT cannot run it"

    def work() -> Iterator[Arrays]:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # it raises what it prints
        interpreter = None
        for frame in frames:
            with explaining(failure):
                interpreter = interpreter or _interpreter(model, inputs, wanted, frame)
                values = {each.name: _variable(interpreter, each) for each in wanted if each.unreadable == "variable"}
                for x in inputs:
                    interpreter.set_tensor(x.index, frame[x.name])
                interpreter.invoke()
                values |= {each.name: _value(interpreter, each) for each in wanted if each.name not in values}
            yield values

    return in_child(work, InputError(f"{failure}: it crashes"))


def unpacked(model: Model) -> Any:  # noqa: ANN401 - the schema has no types
    file = schema.ModelT.InitFromPackedBuf(model.data)
    for buffer in (each for each in file.buffers if each.offset > 1):  # its data follows the flatbuffer
        buffer.data, buffer.offset, buffer.size = np.frombuffer(model.data, np.uint8, buffer.size, buffer.offset), 0, 0
    return file


def packed(file: Any) -> bytes:  # noqa: ANN401
    builder = flatbuffers.Builder()
    builder.Finish(file.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _value(interpreter: Interpreter, tensor: Tensor) -> Array:
    try:
        return np.asarray(interpreter.get_tensor(tensor.index))
    except ValueError:  # it does not hand out an empty tensor
        shape = next(each["shape"] for each in interpreter.get_tensor_details() if each["index"] == tensor.index)
        return np.zeros(0, tensor.dtype).reshape(shape)


def _variable(interpreter: Interpreter, tensor: Tensor) -> Array:
    scale, zero_point = (*tensor.scales, 1)[0], (*tensor.zero_points, 0)[0]
    return np.asarray((interpreter.get_tensor(tensor.index).astype(np.float64) - zero_point) * scale)


def _interpreter(model: Model, inputs: Sequence[Tensor], wanted: Collection[Tensor], frame: Arrays) -> Interpreter:
    """For the file with the operators that `wanted` needs, whose outputs those are. Nothing else of it is changed."""
    file, kept = unpacked(model), _needed(model, inputs, wanted)
    graph: Any = file.subgraphs[model.index]
    graph.operators = [
        each for each, known in zip(graph.operators or (), model.operators, strict=True) if known in kept
    ]
    graph.inputs = [each.index for each in inputs]
    graph.outputs = [each.index for each in wanted if not each.unreadable and each not in inputs]
    file.subgraphs[0], file.signatureDefs, file.metadata = graph, None, None
    needs_xnnpack = any(each.kind in XNNPACK_ONLY for each in kept)
    interpreter = Interpreter(
        model_content=packed(file),
        experimental_op_resolver_type=OpResolverType["AUTO" if needs_xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"],
    )
    for x in inputs:
        interpreter.resize_tensor_input(x.index, frame[x.name].shape)
    interpreter.allocate_tensors()
    return interpreter


def _needed(model: Model, inputs: Collection[Tensor], wanted: Collection[Tensor]) -> set[Operator]:
    """An operator with no outputs, which sets a variable, is needed if its variable is."""
    needed, kept, count = set(wanted), set[Operator](), -1
    while len(kept) > count:
        count = len(kept)
        for operator in reversed(model.operators):
            sets_variable = not operator.outputs and (not operator.inputs or operator.inputs[0] in needed)
            if sets_variable or any(each in needed and each not in inputs for each in operator.outputs):
                kept.add(operator)
                needed.update(filter(None, operator.inputs))
    return kept
