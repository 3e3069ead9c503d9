"""Quantise a float model with ONNX Runtime's quantiser: QDQ, uint8, one scale for each tensor."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import ModelProto, NodeProto
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

from npuseal.errors import InputError
from npuseal.frontends.onnx.attributes import SUPPORTED_OPS
from npuseal.frontends.onnx.part import require_names
from npuseal.frontends.onnx.source import OnnxModel, attributes_of, explaining, kind
from npuseal.graph.model import Array, Arrays


def calibrate(source: OnnxModel, data: Arrays, data_name: str, kept: Sequence[str] = ()) -> OnnxModel:
    """`data` holds samples of each of the model's inputs. The tensors in `kept` keep their names and values."""
    if source.is_quantised:
        raise InputError(f"{source.name} is already quantised", "Leave out --calibrate.")
    require_names(source, kept)
    samples = _samples(source, data, data_name)
    feeds = iter(samples)
    model = _prepared(source, kept)
    options = {
        "ForceQuantizeNoInputCheck": True,
        # ONNX Runtime drops a Relu or Clip and lets the Q's range do its work, but that range always holds zero.
        "QDQKeepRemovableActivations": any(_may_exclude_zero(source, node) for node in source.nodes),
    }
    with tempfile.TemporaryDirectory() as scratch, explaining(f"{source.name}: ONNX Runtime cannot quantise it"):
        before, after = Path(scratch, "float.onnx"), Path(scratch, "qdq.onnx")
        onnx.save(model, before)
        logging.disable(logging.WARNING)  # it gives advice on the root logger
        try:
            quantize_static(
                before,
                after,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                quant_format=QuantFormat.QDQ,
                op_types_to_quantize=SUPPORTED_OPS,
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QUInt8,
                extra_options=options,
            )
        finally:
            logging.disable(logging.NOTSET)
        model = onnx.load(after)
    del model.graph.output[len(source.outputs) :]
    quantised = OnnxModel(model, source.name)
    quantised.notes += [*source.notes, f"quantised to uint8, with the ranges that {len(samples)} samples reached"]
    return quantised


def _samples(source: OnnxModel, data: Arrays, data_name: str) -> list[dict[str, Array]]:
    if set(data) != set(source.inputs):
        hint = "Save one array for each input of the model, under its name: numpy.savez(FILE, **{NAME: samples})."
        raise InputError(f"{data_name}: expected the arrays {source.inputs}, found {list(data)}", hint)
    columns = []
    for name, array in data.items():
        if not (shape := source.shape(name)):
            raise InputError(f"{source.name}: the shape of {name!r} is not fixed", "Fix the sizes of its inputs.")
        sample = shape[1:] if shape[0] == 1 else shape
        if array.dtype.name != source.dtype(name) or array.shape[1:] not in {shape, sample}:
            expected = f"{source.dtype(name)}[{', '.join(map(str, ('samples', *sample)))}]"
            raise InputError(f"{data_name}: {name!r}: expected {expected}, found {array.dtype}{list(array.shape)}")
        if not np.isfinite(array).all():
            raise InputError(f"{data_name}: {name!r}: expected finite numbers, found NaN or infinity")
        columns.append(array.reshape(-1, *shape))
    if len(counts := {len(column) for column in columns}) != 1:
        raise InputError(f"{data_name}: expected equally many samples of each input, found {sorted(counts)}")
    return [dict(zip(data, sample, strict=True)) for sample in zip(*columns, strict=True)]


def _prepared(source: OnnxModel, kept: Sequence[str]) -> ModelProto:
    model = ModelProto()
    model.CopyFrom(source.model)
    del model.graph.node[:]
    model.graph.node.extend(
        each for node in source.nodes for each in _quantisable(source, node, [*kept, *source.outputs])
    )
    # The quantiser never folds an output away.
    model.graph.output.extend(each for each in source.model.graph.value_info if each.name in kept)
    return model


def _quantisable(source: OnnxModel, node: NodeProto, kept: Sequence[str]) -> Iterator[NodeProto]:
    """The quantiser moves a Relu or Clip into the node before it. Where that cannot take it, add one that can."""
    producer = source.producers.get(node.input[0]) if node.input else None
    can_take_it = producer is not None and kind(producer) in SUPPORTED_OPS and node.input[0] not in kept
    if kind(node) not in {"Relu", "Clip"} or can_take_it:
        yield node
        return
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[0] = source.unused_name(f"{node.output[0]}/input")
    yield onnx.helper.make_node("Identity", node.input[:1], copy.input[:1], copy.input[0])
    yield copy


def _may_exclude_zero(source: OnnxModel, node: NodeProto) -> bool:
    if kind(node) != "Clip":
        return False
    given = {key: source.constants.get(name) for key, name in zip(("min", "max"), node.input[1:], strict=False) if name}
    bounds = {"min": 0, "max": 0} | attributes_of(node) | given
    return bounds["min"] is None or bounds["max"] is None or bool(np.any(bounds["min"] > 0) | np.any(bounds["max"] < 0))
