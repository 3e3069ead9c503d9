"""Samples of a model's inputs: the user's, or else noise that fills each input's range."""

import numpy as np
from onnx import ModelProto

from npuseal.errors import InputError
from npuseal.frontends.onnx.nodes import reads_of
from npuseal.frontends.onnx.runner import Runner, nodes_for
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.model import Array, Arrays, Shape, Tensor

NOISE_SAMPLES = 32
Sample = dict[str, Array]


def sizes_from(model: ModelProto, data: Arrays) -> dict[str, Shape]:
    """For each input that has a size with no fixed value, the shape of a sample of it."""
    shapes = {}
    for each in model.graph.input:
        sizes = [size.dim_value for size in each.type.tensor_type.shape.dim]
        if each.name in data and min(sizes[1:] or sizes, default=1) < 1:
            shape = data[each.name].shape[1:]
            shapes[each.name] = (1, *shape) if len(shape) == len(sizes) - 1 else shape
    return shapes


def samples_of(source: OnnxModel, data: Arrays, data_name: str) -> list[Sample]:
    """If `data` leaves out the model's state, its samples are the frames of a stream, which begins with zeros."""
    needed = {name for node in nodes_for(source, source.outputs) for name in reads_of(node)}
    read = [name for name in source.inputs if (name in needed and name not in source.state) or name in data]
    if set(data) != set(read):
        hint = "Save one array for each input of the model, under its name: numpy.savez(FILE, **{NAME: samples})."
        raise InputError(f"{data_name}: expected the arrays {read}, found {list(data)}", hint)
    columns = []
    for name, array in data.items():
        if not (shape := source.shape(name)):
            raise InputError(f"{source.name}: the shape of {name!r} is not fixed", "Give it with --shape.")
        sample, dtype = shape[1:] if shape[0] == 1 else shape, source.dtype(name)
        is_typed = array.dtype.name == dtype or (array.dtype.kind, dtype) == ("f", "float32")
        if not is_typed or array.shape[1:] not in {shape, sample}:
            expected = f"{dtype}[{', '.join(map(str, ('samples', *sample)))}]"
            raise InputError(f"{data_name}: {name!r}: expected {expected}, found {array.dtype}{list(array.shape)}")
        if not np.isfinite(array).all():
            raise InputError(f"{data_name}: {name!r}: expected finite numbers, found NaN or infinity")
        columns.append(array.reshape(-1, *shape).astype(dtype, copy=False))
    if len(counts := {len(column) for column in columns}) != 1:
        raise InputError(f"{data_name}: expected equally many samples of each input, found {sorted(counts)}")
    samples = [dict(zip(data, sample, strict=True)) for sample in zip(*columns, strict=True)]
    if carried := {x: y for x, y in source.state.items() if x not in data}:
        run, state = (
            Runner(source, carried.values()),
            {x: np.zeros(source.shape(x) or (), source.dtype(x)) for x in carried},
        )
        for frame in samples:
            frame.update(state)
            results = run(frame)
            state = {x: results[y] for x, y in carried.items()}
    return samples


def noise(source: OnnxModel, inputs: dict[str, Tensor]) -> list[Sample]:
    """From smooth to rough, and from faint to the whole range. `inputs` has the encoding of each."""
    random, samples = np.random.default_rng(0), []
    for number in range(NOISE_SAMPLES):
        sample = {}
        for name, x in inputs.items():
            grain, (low, high) = 1 << number % 4, x.span * (0.125, 0.5, 1, 1)[number // 4 % 4]
            coarse = random.uniform(low, high, [-(-size // grain) for size in x.shape])
            reals = coarse[np.ix_(*(np.arange(size) // grain for size in x.shape))]
            sample[name] = reals.astype(np.float32) if source.dtype(name) == "float32" else x.quantise(reals)
        samples.append(sample)
    return samples
