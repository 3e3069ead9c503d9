"""Read an ONNX file, and bring it to one form: a recent opset, float32, and inputs of fixed sizes."""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import onnx_ir as ir
from onnx import ModelProto, external_data_helper, version_converter

from npuseal import files
from npuseal.frontends.onnx.values import DEQUANTISE, QUANTISE, explaining
from npuseal.graph.model import OpenShape, Shape
from npuseal.schema import sha256

OPSET = 20  # older models are converted to it, so that every operation has one spelling


def load(data: bytes, path: Path) -> tuple[ModelProto, str]:
    """The model just as its file has it, and its SHA-256. External data may be behind a link, as in a cache."""
    with explaining(f"{path}: expected a TFLite or ONNX model, found neither"):
        model = onnx.load_model_from_string(data)
    contents: dict[str, bytes] = {}
    stored = (*model.graph.initializer, *(attribute.t for node in model.graph.node for attribute in node.attribute))
    for tensor in filter(external_data_helper.uses_external_data, stored):
        with explaining(f"{path}: its external data cannot be read"):
            info = external_data_helper.ExternalDataInfo(tensor)
            if (name := PurePosixPath(info.location)).is_absolute() or ".." in name.parts:
                raise ValueError(f"expected a file in the model's folder, found {info.location!r}")
            if info.location not in contents:
                contents[info.location] = files.read(path.parent / name)
        start = info.offset or 0
        tensor.raw_data = contents[info.location][start : start + info.length if info.length else None]
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model, sha256(b"".join([data, *contents.values()]))


def declared_shapes(model: ModelProto) -> dict[str, OpenShape]:
    stored = {each.name for each in model.graph.initializer}
    inputs = {each.name: each.type.tensor_type.shape.dim for each in model.graph.input if each.name not in stored}
    return {name: tuple(max(size.dim_value, 0) or None for size in sizes) for name, sizes in inputs.items()}


def modernised(original: ModelProto) -> ir.Model:
    """A checked copy, in which no constant is also an input, and Q and DQ are ONNX's own."""
    proto = copy.deepcopy(original)
    graph, stored = proto.graph, {each.name for each in original.graph.initializer}
    _require_text(proto)
    proto.ir_version = max(proto.ir_version, 7) if proto.ir_version else 0
    del graph.input[:]
    graph.input.extend(each for each in original.graph.input if each.name not in stored)
    for node in graph.node:
        if node.op_type in {QUANTISE, DEQUANTISE} or node.domain == "ai.onnx":
            node.domain = "" if node.domain in {"com.microsoft", "ai.onnx"} else node.domain
    for each in proto.opset_import:
        each.domain = "" if each.domain == "ai.onnx" else each.domain
    # ONNX Runtime takes an output with no shape, and the checker does not.
    shapeless = [each.type.tensor_type for each in graph.output if not each.type.tensor_type.HasField("shape")]
    for tensor in shapeless:
        tensor.shape.SetInParent()
    onnx.checker.check_model(proto)
    for tensor in shapeless:
        tensor.ClearField("shape")
    if not (opsets := [each.version for each in proto.opset_import if not each.domain]):
        proto.opset_import.add(version=OPSET)
    opset = max(opsets, default=OPSET)
    model = ir.from_proto(version_converter.convert_version(proto, OPSET) if opset < OPSET else proto)
    for each in model.graph.all_nodes():
        if each.op_type == "Resize" and opset < 11:  # the converter leaves it the defaults of 11, which differ
            each.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            each.attributes.add(ir.AttrString("nearest_mode", "simple"))
    _widen_float16(model.graph)
    return model


def fix_sizes(graph: ir.Graph, shapes: Mapping[str, Shape]) -> Iterator[str]:
    """Give the inputs their `shapes`, and any other open batch the size 1. Yields a note for each such batch."""
    symbols: dict[str, int] = {}  # a size that is named, such as `batch`, is the same in every input
    for value in sorted(graph.inputs, key=lambda each: each.name not in shapes):
        declared = list(value.shape or ())
        names = [each.value if isinstance(each, ir.SymbolicDim) and each.value else "" for each in declared]
        fixed = [
            size if isinstance(size, int) and size > 0 else symbols.get(name)
            for size, name in zip(declared, names, strict=True)
        ]
        sizes = [*shapes.get(str(value.name), fixed)]
        if len(sizes) > 1 and not sizes[0]:
            yield f"the first axis of {value.name!r} has no fixed size; it is taken as a batch of 1"
            sizes[0] = 1
        symbols |= {name: size for name, size in zip(names, sizes, strict=False) if name.isidentifier() and size}
        value.shape = ir.Shape(sizes) if sizes or value.shape is not None else None


def _widen_float16(graph: ir.Graph) -> None:
    """float32 holds every value of a float16 model, and the quantiser chooses its own types."""
    half, single = ir.DataType.FLOAT16, ir.DataType.FLOAT
    for node in graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name in {"to", "output_dtype"} and attribute.value == half:
                node.attributes[name] = ir.AttrInt64(name, single)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == half:
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype(np.float32)))
    for value in ir.convenience.create_value_mapping(graph).values():
        if value.dtype == half:
            value.dtype = single
            value.const_value = value.const_value and ir.tensor(value.const_value.numpy().astype(np.float32))


def _require_text(model: ModelProto) -> None:
    """Protobuf gives bytes in place of a string that is not UTF-8."""
    graph = model.graph
    names = [each.name for each in (*graph.input, *graph.initializer, *graph.node)]
    for name in (*names, *(output for node in graph.node for output in node.output)):
        if not isinstance(name, str):
            raise TypeError(f"the name {name!r} is not UTF-8")
