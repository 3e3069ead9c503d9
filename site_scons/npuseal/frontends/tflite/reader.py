"""Read a TFLite flatbuffer into a Model. The schema package checks nothing, so every size and index is checked here."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np
import tflite

from npuseal.errors import InputError
from npuseal.frontends.tflite.model import NUMPY_TYPES, Model, Operator, Options, Tensor
from npuseal.graph.model import Array, Shape, UniqueNames

MAX_ENTRIES = 100_000  # in each list: tensors, buffers, operators, one operator's inputs
MAX_RANK = 8
MAX_ELEMENTS = 1 << 30
# Parts of a flatbuffer can be shared, so a small file can describe a huge model. These limit the sum over every use.
MAX_GROWTH = 256  # times the file's size
MAX_BYTES = 1 << 30

DEFAULT_SIGNATURE = "serving_default"
OPTION_TABLES = {
    "ADD": "AddOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
    "CONCATENATION": "ConcatenationOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MUL": "MulOptions",
    "SOFTMAX": "SoftmaxOptions",
    "STRIDED_SLICE": "StridedSliceOptions",
    "SUB": "SubOptions",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTMOptions",
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), "ReducerOptions"),
    **{
        kind: kind.title().replace("_", "") + "Options"
        for kind in (
            *("DIV", "GELU", "GATHER", "PACK", "UNPACK", "MIRROR_PAD", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"),
            *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE_CONV", "VAR_HANDLE", "CALL_ONCE"),
        )
    },
}
DAMAGED = "The file is damaged or cut short. Copy, download or convert it again."

T = TypeVar("T")


def enum_name(enum: type, value: int) -> str:
    """The schema's name for a value, which may be newer than the schema."""
    return next((name for name, each in vars(enum).items() if each == value), f"{enum.__name__}_{value}")


def read(data: bytes, source: str) -> Model:
    """Raises InputError, which calls the file `source`, unless `data` is a whole and consistent TFLite model."""
    if data[4:8] != b"TFL3":
        found = repr(data[4:8]) if len(data) >= 8 else f"a file of {len(data)} bytes"
        hint = "Give a .tflite file, as the LiteRT converter writes it."
        raise InputError(f"{source}: expected a TFLite model, with b'TFL3' at byte 4, found {found}", hint)
    reader = _Reader(data, source)
    try:
        return reader.model()
    except (struct.error, IndexError, TypeError, ValueError):  # how flatbuffers and NumPy report a bad offset
        raise reader.damaged(f"data within the file's {len(data)} bytes", "an offset or length beyond them") from None


class _StrictBytes(bytes):
    """Flatbuffers reads a string as a slice, which would stop quietly at the end of the file."""

    def __getitem__(self, key: Any) -> Any:  # noqa: ANN401
        if isinstance(key, slice) and key.stop > len(self):
            raise IndexError(key)
        return super().__getitem__(key)


class _Reader:
    def __init__(self, data: bytes, source: str) -> None:
        self.original, self.data, self.source = data, _StrictBytes(data), source
        self.place = "header"  # what is being read, for messages
        self.limit = min(MAX_GROWTH * len(data), MAX_BYTES)
        self.used = 0

    def damaged(self, expected: str, found: object) -> InputError:
        return InputError(f"{self.source}: {self.place}: expected {expected}, found {found}", DAMAGED)

    def charge(self, size: int) -> None:
        self.used += size
        if self.used > self.limit:
            raise self.damaged(f"at most {self.limit} bytes of names and data, counting every use", "more")

    def count(self, length: int, what: str) -> range:
        if length > MAX_ENTRIES:
            raise self.damaged(f"at most {MAX_ENTRIES} {what}s", length)
        self.charge(64 * length)
        return range(length)

    def each(self, what: str, length: int, read_one: Callable[[int], T]) -> list[T]:
        found = []
        for index in self.count(length, what):
            self.place = f"{what} {index}"
            found.append(read_one(index))
        self.place = "model"
        return found

    def pick(self, entries: Sequence[T], index: int, what: str) -> T:
        if not 0 <= index < len(entries):
            raise self.damaged(f"the index of one of the {len(entries)} {what}s", index)
        return entries[index]

    def text(self, raw: bytes | None) -> str:
        self.charge(len(raw or b""))
        return (raw or b"").decode(errors="backslashreplace")

    def model(self) -> Model:
        root = tflite.Model.GetRootAs(self.data, 0)
        if root.Version() != 3:
            raise self.damaged("schema version 3", root.Version())
        if root.SubgraphsLength() == 0:
            raise self.damaged("a subgraph", "none")
        kinds = self.each("operator code", root.OperatorCodesLength(), lambda i: self.kind(root.OperatorCodes(i)))
        buffers = self.each("buffer", root.BuffersLength(), lambda i: self.buffer(root.Buffers(i)))

        def with_body(operator: Operator) -> Operator:
            if operator.kind != "CALL_ONCE":
                return operator
            index = self.pick(range(root.SubgraphsLength()), operator.options.init_subgraph_index, "subgraph")
            return replace(operator, body=self.subgraph(root, index, kinds, buffers).operators)

        signature, index = self.signature(root)
        model = self.subgraph(root, self.pick(range(root.SubgraphsLength()), index, "subgraph"), kinds, buffers)
        self.check_order(model)
        return replace(model, operators=tuple(map(with_body, model.operators)), signature=signature)

    def signature(self, root: tflite.Model) -> tuple[str, int]:
        """The name of the one to take, if there are several, and the index of its subgraph."""
        tables = self.each("signature", root.SignatureDefsLength(), root.SignatureDefs)
        indexes = {self.text(each.SignatureKey()): each.SubgraphIndex() for each in tables}
        if len(set(indexes.values())) <= 1:
            return "", next(iter(indexes.values()), 0)
        if DEFAULT_SIGNATURE not in indexes:
            hint = f"Convert the one that you want alone, with signature_keys=[NAME], or name it {DEFAULT_SIGNATURE}."
            raise InputError(f"{self.source}: expected one signature, found {list(indexes)}", hint)
        return DEFAULT_SIGNATURE, indexes[DEFAULT_SIGNATURE]

    def subgraph(self, root: tflite.Model, number: int, kinds: list[tuple[str, bool]], buffers: list[Array]) -> Model:
        graph = root.Subgraphs(number)
        inputs = [graph.Inputs(i) for i in self.count(graph.InputsLength(), "input")]
        outputs = [graph.Outputs(i) for i in self.count(graph.OutputsLength(), "output")]
        given = self.each("tensor", graph.TensorsLength(), lambda i: self.text(graph.Tensors(i).Name()))
        names = _unique(given, first={*inputs, *outputs})

        def tensor(index: int) -> Tensor:
            found = self.tensor(table := graph.Tensors(index), names[index], buffers)
            signature = (
                table.ShapeSignatureAsNumpy() if table.ShapeSignatureLength() == len(found.shape) > 0 else found.shape
            )
            sizes = tuple(None if given < 0 else size for size, given in zip(found.shape, signature, strict=True))
            return replace(found, index=index, open_shape=sizes)

        tensors = self.each("tensor", len(names), tensor)
        operators = self.each(
            "operator", graph.OperatorsLength(), lambda i: self.operator(graph.Operators(i), kinds, tensors)
        )
        return Model(
            tensors=tuple(tensors),
            inputs=tuple(self.pick(tensors, index, "tensor") for index in inputs),
            outputs=tuple(self.pick(tensors, index, "tensor") for index in outputs),
            operators=tuple(operators),
            index=number,
            source=self.source,
            data=self.original,
        )

    def kind(self, table: tflite.OperatorCode) -> tuple[str, bool]:
        # LiteRT takes the larger of two fields. The package's BuiltinCode() hides the newer one when it is small.
        raw = table._tab  # noqa: SLF001
        newer = struct.unpack_from("<i", self.data, raw.Pos + raw.Offset(10))[0] if raw.Offset(10) else 0
        code = max(newer, table.DeprecatedBuiltinCode())
        if code == tflite.BuiltinOperator.CUSTOM:
            return self.text(table.CustomCode()) or "CUSTOM", True
        return enum_name(tflite.BuiltinOperator, code), False

    def buffer(self, table: tflite.Buffer) -> Array:
        if table.Offset() > 1:  # the data follows the flatbuffer
            if table.Offset() + table.Size() > len(self.data):
                raise IndexError(table.Offset())
            return np.frombuffer(self.data, np.uint8, table.Size(), table.Offset())
        return table.DataAsNumpy() if table.DataLength() else np.empty(0, np.uint8)

    def tensor(self, table: tflite.Tensor, name: str, buffers: list[Array]) -> Tensor:
        if table.ShapeLength() > MAX_RANK:
            raise self.damaged(f"at most {MAX_RANK} axes", table.ShapeLength())
        shape = tuple(table.Shape(i) for i in range(table.ShapeLength()))
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS:
            raise self.damaged(f"a shape of 0 to {MAX_ELEMENTS} elements", list(shape))
        dtype = enum_name(tflite.TensorType, table.Type()).lower()
        buffer = self.pick(buffers, table.Buffer(), "buffer")
        quantisation = table.Quantization()
        if table.IsVariable():
            if not (quantisation and quantisation.ScaleLength()):
                return Tensor(name, dtype, shape, unreadable="variable")
            return Tensor(name, dtype, shape, *self.quantisation(quantisation, shape), unreadable="variable")
        if table.Sparsity() is not None:
            return Tensor(name, dtype, shape, unreadable="sparse")
        if buffer.size and dtype not in NUMPY_TYPES:
            return Tensor(name, dtype, shape, unreadable=dtype)
        data = None
        if buffer.size:
            if buffer.size != (size := math.prod(shape) * np.dtype(dtype).itemsize):
                raise self.damaged(f"{size} bytes for {dtype}{list(shape)}", f"a buffer of {buffer.size}")
            data = buffer.view(dtype).reshape(shape)
        # Blockwise and custom quantisation keep their scales elsewhere.
        if quantisation is None or quantisation.DetailsType() or not quantisation.ScaleLength():
            return Tensor(name, dtype, shape, data=data)
        return Tensor(name, dtype, shape, *self.quantisation(quantisation, shape), data=data)

    def quantisation(
        self, table: tflite.QuantizationParameters, shape: Shape
    ) -> tuple[tuple[float, ...], tuple[int, ...], int]:
        count = table.ScaleLength()
        # Old converters gave a depthwise convolution's bias the axis of its weights.
        axis = table.QuantizedDimension() if count > 1 and len(shape) > 1 else 0
        if count > 1 and not (0 <= axis < len(shape) and shape[axis] == count):
            raise self.damaged(f"one scale, or one for each index along axis {axis} of {list(shape)}", count)
        if table.ZeroPointLength() not in {1, count}:
            raise self.damaged(f"a zero point for each of {count} scales", table.ZeroPointLength())
        self.charge(12 * count)
        scales = table.ScaleAsNumpy()
        return tuple(scales.tolist()), tuple(np.broadcast_to(table.ZeroPointAsNumpy(), count).tolist()), axis

    def operator(self, table: tflite.Operator, kinds: list[tuple[str, bool]], tensors: list[Tensor]) -> Operator:
        kind, is_custom = self.pick(kinds, table.OpcodeIndex(), "operator code")
        indices = [table.Inputs(i) for i in self.count(table.InputsLength(), "input")]
        inputs = [None if index == -1 else self.pick(tensors, index, "tensor") for index in indices]
        outputs = [self.pick(tensors, table.Outputs(i), "tensor") for i in self.count(table.OutputsLength(), "output")]
        self.charge(len(kind))
        for tensor in filter(None, (*inputs, *outputs)):
            self.charge(len(tensor.name) + 12 * len(tensor.scales) + (0 if tensor.data is None else tensor.data.nbytes))
        self.charge(table.CustomOptionsLength())
        custom = table.CustomOptionsAsNumpy().tobytes() if table.CustomOptionsLength() else b""
        return Operator(kind, is_custom, tuple(inputs), tuple(outputs), _options(table, kind), custom)

    def check_order(self, model: Model) -> None:
        if not model.outputs:
            raise self.damaged("an output", "none")
        stored = {tensor for tensor in model.tensors if tensor.data is not None}
        written: set[Tensor] = set()

        def write(tensors: Sequence[Tensor]) -> None:
            for tensor in tensors:
                if tensor in written or tensor in stored:
                    raise self.damaged("one source for each tensor", f"a second for {tensor.name!r}")
                written.add(tensor)

        write(model.inputs)
        for index, operator in enumerate(model.operators):
            self.place = f"operator {index} ({operator.kind})"
            for tensor in filter(None, operator.inputs):
                if not (tensor in written or tensor in stored or tensor.unreadable or 0 in tensor.shape):
                    raise self.damaged("inputs that have a value by then", f"{tensor.name!r}, which has none")
            write(operator.outputs)
        self.place = "model"
        for tensor in model.outputs:
            if tensor not in written and tensor not in stored:
                raise self.damaged("outputs that have a value", f"{tensor.name!r}, which has none")


def _options(operator: tflite.Operator, kind: str) -> Options:
    name, raw = OPTION_TABLES.get(kind), operator.BuiltinOptions()
    if name is None or raw is None or operator.BuiltinOptionsType() != getattr(tflite.BuiltinOptions, name):
        return Options()
    table = getattr(tflite, name)()
    table.Init(raw.Bytes, raw.Pos)
    getters = {field.name: getattr(table, field.name.title().replace("_", ""), None) for field in fields(Options)}
    return Options(**{key: getter() for key, getter in getters.items() if getter})


def _unique(given: list[str], first: set[int]) -> list[str]:
    """Of the tensors that share a name one keeps it, by preference one whose index is in `first`."""
    owners: dict[str, int] = {}
    for index in sorted(range(len(given)), key=lambda index: index not in first):
        owners.setdefault(given[index], index)
    names = UniqueNames(set(given))
    return [name if name and owners[name] == i else names(name or f"tensor{i}") for i, name in enumerate(given)]
