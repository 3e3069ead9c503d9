"""Give a Q and a DQ to every tensor of a model that a graph needs as codes, and that has none.

In a float model that is all of them. In a quantised one it is what its exporter left out, and no scale that it has is
changed. A tensor takes a neighbour's encoding where that loses nothing, and otherwise the range that samples reach.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import numpy as np
from onnx import NodeProto

from npuseal.errors import InputError, RefusedError
from npuseal.frontends import Method
from npuseal.frontends.onnx.attributes import SUPPORTED_OPS, operands_of
from npuseal.frontends.onnx.constants import WEIGHTED
from npuseal.frontends.onnx.editor import Editor
from npuseal.frontends.onnx.nodes import DEQUANTISE, MOVES, QUANTISE, input_at, kind, label
from npuseal.frontends.onnx.ranges import MASK_ADVICE, PERCENTILE, UNBOUNDED, ranges_of
from npuseal.frontends.onnx.samples import Sample, noise
from npuseal.frontends.onnx.source import OnnxModel
from npuseal.graph.model import Array, Encoding, Tensor
from npuseal.text import count

NOISE_MARGIN = 1.5  # real inputs may drive a network further than noise does
UNFUSED = {*MOVES, "Relu", "Clip"}
LARGEST_BIAS = 2**30  # in codes, which leaves room for the sums


def fitting(low: float, high: float, dtype: str, least_scale: float = 0) -> Encoding:
    """The encoding whose codes just cover a range, and zero."""
    low, high = min(low, 0), max(high, 0)
    scale = float(np.float32(max((high - low) / 255 or 1 / 255, least_scale, 1e-30)))
    return Encoding(dtype=dtype, scales=[scale], zero_point=round(-low / scale) + int(np.iinfo(dtype).min))


class Quantiser:
    """It looks at `nodes` alone. The tensors in `kept` get codes of their own, even before a Relu."""

    def __init__(self, source: OnnxModel, nodes: Iterable[NodeProto], kept: Collection[str] = ()) -> None:
        self.source, self.kept, self.editor = source, kept, Editor(source.model)
        self.nodes = [node for node in nodes if kind(node) in SUPPORTED_OPS and self._gives_floats(node)]
        self.encodings: dict[str, Encoding] = {}
        given = (self._given(node) for node in source.nodes if kind(node) == QUANTISE)
        self.dtype = next((each.dtype for each in given if each), "uint8")

    @cached_property
    def missing(self) -> list[str]:
        """The computed tensors that lack codes."""
        source, made = self.source, {name for node in self.nodes for name in node.output}
        names = (name for node in self.nodes for name in (*operands_of(node), *node.output) if name)
        floats = [name for name in dict.fromkeys(names) if source.dtype(name) == "float32" and source.shape(name)]
        bare = [n for n in floats if n not in source.constants and source.producer(n, DEQUANTISE) is None]
        return [name for name in bare if not (name in made and (self._is_quantised(name) or self._is_fused(name)))]

    def quantise(self, samples: Sequence[Sample] | None, method: Method = "minmax") -> OnnxModel:
        """Without samples, the ranges that no neighbour gives are found with noise."""
        notes = []
        if not (self.missing or any(self._needs_codes(n, i) for n in self.nodes for i in range(len(n.input)))):
            return self.source
        self._spread()
        if unknown := [name for name in self.missing if name not in self.encodings and not self._follows(name)]:
            margin = 1 if samples else NOISE_MARGIN
            ranges = ranges_of(self.source, unknown, samples or self._noise(), is_robust=method == "percentile")
            fitted = {name: fitting(low * margin, high * margin, self.dtype) for name, (low, high) in ranges.items()}
            self.encodings |= {name: each for name, each in fitted.items() if name not in self.source.state}
            self._spread()
            self.encodings |= {x: self._encoding(y) or fitted[x] for x, y in self.source.state.items() if x in fitted}
            basis = f"the ranges that {count(len(samples), 'sample')} reached" if samples else "ranges found with noise"
            basis += f", less {100 - PERCENTILE:.2g}% at each end" * (method == "percentile")
            lacking = f"{count(len(unknown), 'tensor')}, such as {unknown[0]!r}, had no scale. Each is now"
            notes.append(f"{lacking if self.source.is_quantised else 'quantised to'} {self.dtype}, with {basis}")
            self._spread()
        notes += self._write()
        return self.source.rewritten(self.editor.finish(), notes)

    @classmethod
    def around_moves(cls, source: OnnxModel) -> OnnxModel:
        """Only the codes that change no value: a rewrite may have left a Reshape, say, between a node and its Q."""
        is_exact = MOVES - {"Resize"}
        computed = (n for n in source.nodes if n.input and n.input[0] in source.producers)
        quantiser = cls(source, (n for n in computed if kind(n) in is_exact))
        quantiser._spread()
        if not quantiser.encodings:
            return source
        quantiser._write()
        return source.rewritten(quantiser.editor.finish(), [])

    def _gives_floats(self, node: NodeProto) -> bool:
        return any(self.source.dtype(name) == "float32" for name in operands_of(node))

    def _given(self, node: NodeProto) -> Encoding | None:
        """Of a Q or DQ with one scale."""
        source = self.source
        scale, zero_point = source.constants.get(node.input[1]), source.constants.get(input_at(node, 2), np.zeros(1))
        dtype = source.dtype(node.output[0] if kind(node) == QUANTISE else node.input[0])
        if scale is None or scale.size != 1 or not 1e-30 < scale.item() < 1e30 or dtype not in {"uint8", "int8"}:
            return None
        return Encoding(dtype=dtype, scales=[scale.item()], zero_point=int(zero_point.item(0)))

    def _is_quantised(self, name: str) -> bool:
        """Whether only Qs need it, and they agree."""
        readers = self.source.readers[name]
        if name in self.source.outputs or any(kind(node) != QUANTISE for node in readers):
            return False
        return len({self._given(node) for node in readers}) == 1

    def _is_fused(self, name: str) -> bool:
        """A Relu or Clip after it lends it a range, which always holds zero."""
        activation, can_take_it = self.source.fused_activation(name), kind(self.source.producers[name]) not in UNFUSED
        return activation is not None and self._is_taken(activation) and can_take_it and name not in self.kept

    def _encoding(self, name: str) -> Encoding | None:
        if (node := self.source.producer(name, DEQUANTISE)) is not None:
            return self._given(node)
        if name not in self.encodings and self._is_quantised(name):
            return self._given(self.source.readers[name][0])
        return self.encodings.get(name)

    def _follows(self, name: str) -> bool:
        """Whether it only has some of another tensor's values, and so takes that one's encoding."""
        node = self.source.producers.get(name)
        return (
            node is not None
            and kind(node) in MOVES
            and node.input[0] not in self.source.constants
            and self._is_taken(node)
        )

    def _is_taken(self, node: NodeProto) -> bool:
        return id(node) in self._taken

    @cached_property
    def _taken(self) -> set[int]:
        return set(map(id, self.nodes))

    def _spread(self) -> None:
        """Up through moves that alone read a tensor, since to round before them is the same; then down."""
        source, missing = self.source, set(self.missing)
        for node in reversed(self.nodes):
            name, found = node.input[0], {self._encoding(each) for each in node.output}
            is_alone = len(source.readers[name]) == 1 and name not in source.outputs
            if (
                kind(node) in MOVES - {"Resize"}
                and name in missing
                and is_alone
                and len(found) == 1
                and (encoding := found.pop())
            ):
                self.encodings.setdefault(name, encoding)
        for name in missing.intersection(source.inputs):
            if given := [self._given(node) for node in source.readers[name] if kind(node) == QUANTISE]:
                self.encodings |= {name: given[0]} if given[0] and name not in self.encodings else {}
        for node in self.nodes:
            if kind(node) in MOVES and (encoding := self._encoding(node.input[0])):
                self.encodings |= {n: encoding for n in node.output if n in missing and n not in self.encodings}

    def _noise(self) -> list[Sample]:
        source, inputs = self.source, {}
        for name in (each for each in source.inputs if source.readers[each]):
            given = (self._given(node) for node in source.readers[name] if kind(node) in {QUANTISE, DEQUANTISE})
            if not (encoding := self._encoding(name) or next(given, None)) or not (shape := source.shape(name)):
                hint = "Give samples of its inputs: --calibrate DATA.npz, or for scons, calibrate=DATA.npz."
                raise InputError(f"{source.name}: only a part of it is quantised, and {name!r} has no scale", hint)
            inputs[name] = Tensor(name=name, shape=shape, **dict(encoding))
        return noise(source, inputs)

    def _write(self) -> list[str]:
        source, editor, notes = self.source, self.editor, []
        reals: dict[str, str] = {}  # what the readers of each newly quantised tensor read in its place
        for name in filter(self.encodings.__contains__, source.inputs):
            reals[name] = self._round(name, self.encodings[name], editor.name(f"{name}/real"))
        for old in source.nodes:
            node = NodeProto()
            node.CopyFrom(old)
            node.input[:] = [reals.get(name, name) for name in old.input]
            if kind(node) == QUANTISE and old.input[0] in reals:
                node.input[0] = editor.add("Identity", node.input[0], out=editor.name(f"{node.output[0]}/real"))
            for place, name in enumerate(old.input if self._is_taken(old) else ()):
                if self._needs_codes(old, place):
                    node.input[place] = self._constant(old, place)
                    notes += [f"{name!r} is rounded to {self.dtype} with one scale"] * source.is_quantised
            results = [name for name in old.output if name in self.encodings]
            exact = {name: editor.name(f"{name}/exact") if name in source.outputs else name for name in results}
            node.name, node.output[:] = label(old), [exact.get(name, name) for name in old.output]
            editor.write(node)
            for name in results:
                real = name if name in source.outputs else editor.name(f"{name}/real")
                reals[name] = self._round(exact[name], self.encodings[name], real)
        return notes

    def _round(self, name: str, encoding: Encoding, real: str, codes: Array | None = None) -> str:
        editor = self.editor
        values = np.array(encoding.scales[0], np.float32), np.array(encoding.zero_point, encoding.dtype)
        settings = [
            editor.constant(each, f"{name}/{part}") for each, part in zip(values, ("scale", "zero"), strict=True)
        ]
        if codes is None:
            stored = editor.add(QUANTISE, name, *settings, out=editor.name(f"{name}/codes"))
        else:
            stored = editor.constant(codes, f"{name}/codes")
        return editor.add(DEQUANTISE, stored, *settings, out=real)

    def _needs_codes(self, node: NodeProto, place: int) -> bool:
        """A float constant; or one with int32 codes or several scales, where only a bias or weights may have those."""
        source, name = self.source, node.input[place]
        stays_float = (kind(node) in WEIGHTED and place == 2) or (kind(node) == "LayerNormalization" and place > 0)
        if place >= len(operands_of(node)) or source.dtype(name) != "float32" or stays_float:
            return False
        if (dequantise := source.producer(name, DEQUANTISE)) is None or dequantise.input[0] not in source.constants:
            return name in source.constants
        are_weights = place == 1 and (
            kind(node) in WEIGHTED or (kind(node), len(source.shape(name) or ())) == ("MatMul", 2)
        )
        return not are_weights and self._given(dequantise) is None

    def _constant(self, node: NodeProto, place: int) -> str:
        name, least_scale = node.input[place], 0.0
        values = self.editor.reals(name)
        assert values is not None  # noqa: S101
        if not (largest := np.abs(values).max()) < UNBOUNDED:
            found = f"the constant {name!r} of {kind(node)} {label(node)!r} reaches {largest:g}"
            raise RefusedError(f"{self.source.name}: {found}", MASK_ADVICE)
        bias = self.editor.reals(input_at(node, 2)) if kind(node) in WEIGHTED else None
        if bias is not None and (x := self._encoding(node.input[0])):  # the bias has the product of the two scales
            least_scale = float(np.abs(bias).max()) / x.scales[0] / LARGEST_BIAS
        encoding = fitting(float(values.min()), float(values.max()), self.dtype, least_scale)
        codes = Tensor(name=name, shape=values.shape, **dict(encoding)).quantise(values)
        return self._round(name, encoding, self.editor.name(f"{name}/real"), codes)
