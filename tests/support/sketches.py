"""Build a graph node by node, with seeded weights and output scales that fit, and run it on the simulator."""

import json
import tempfile
from pathlib import Path

import numpy as np

from bundles import DEFAULTS
from graphs import graph_from, npy
from npuseal.backend.equivalence import check_plan
from npuseal.backend.lowerings import lower
from npuseal.conformance.comparison import compare
from npuseal.conformance.probes import Prober
from npuseal.conformance.qualification import check_results, reference_vectors
from npuseal.conformance.user_vectors import all_vectors
from npuseal.data.arrays import format_npz
from npuseal.execution.vendor import LoggingDevice
from npuseal.graph.model import Tensor
from npuseal.graph.ops import OPERATIONS
from npuseal.graph.passes import run_passes

LOGS = tempfile.TemporaryDirectory()
MIDDLE = {"uint8": 128, "int8": 0}


class Sketch:
    def __init__(self, dtype="uint8", seed=0):
        self.dtype, self.random = dtype, np.random.default_rng(seed)
        self.definition = {"inputs": {}, "constants": {}, "nodes": []}
        self.files, self.reals, self.types = {}, {}, {}

    def input(self, *shape, scale=1 / 32):
        name = self._name(self.random.uniform(-128 * scale, 128 * scale, shape), self._type(scale, 0))
        self.definition["inputs"][name] = {**self.types[name], "shape": shape}
        return name

    def constant(self, *shape, scale=1 / 300, axis=None, like=None):
        """With `axis`, it is int8 with a scale for each channel."""
        kind = self.types[like] if like else self._type(scale, -3)
        if axis is not None:
            kind = {"dtype": "int8", "axis": axis, "scale": list(scale * self.random.uniform(1, 2, shape[axis]))}
        return self._constant(self.random.uniform(-100 * scale, 100 * scale, shape), kind)

    def bias(self, size, x, weights):
        kind = {"dtype": "float32"}
        if self.dtype == "int16":
            kind = {"dtype": "int32", "position": self.types[x]["position"] + self.types[weights]["position"]}
        elif self.dtype != "float16":
            scale = np.float32(self.types[x]["scale"]) * np.array(self.types[weights]["scale"], np.float32)
            kind = {"dtype": "int32", "scale": scale.tolist()} | ({"axis": 0} if scale.ndim else {})
        return self._constant(self.random.uniform(-1, 1, size) * min(1, 2.0 ** (30 - kind.get("position", 0))), kind)

    def floats(self, *shape):
        return self._constant(self.random.uniform(-1, 1, shape), {"dtype": "float32"})

    def node(self, op, *inputs, like=None, **attributes):
        """The output is quantised as `like` is, or else to cover its values."""
        reals = OPERATIONS[op](**attributes).results([self.reals.get(name) for name in inputs])[0]
        low, high = min(reals.min(), -0.01), max(reals.max(), 0.01)
        scale = (high - low) / 251
        name = self._name(reals, self.types[like] if like else self._type(scale, round(-low / scale) - 126))
        self.definition["nodes"].append(
            {"op": op, "inputs": inputs, "outputs": {name: self.types[name]}, "attributes": attributes}
        )
        return name

    def split(self, x, **attributes):
        names = [
            self._name(piece, self.types[x]) for piece in OPERATIONS["Split"](**attributes).evaluate(self.reals[x])
        ]
        outputs = {name: self.types[name] for name in names}
        self.definition["nodes"].append({"op": "Split", "inputs": [x], "outputs": outputs, "attributes": attributes})
        return tuple(names)

    def text(self, *outputs, tolerance=1):
        outputs = [name for each in outputs for name in ([each] if isinstance(each, str) else each)]
        return json.dumps(self.definition | {"outputs": outputs, "tolerance": tolerance}, indent=1)

    def graph(self, *outputs, tolerance=1):
        return graph_from(self.text(*outputs, tolerance=tolerance), self.files, "sketch")

    def _type(self, scale, shift):
        if self.dtype == "float16":
            return {"dtype": "float16"}
        if self.dtype == "int16":
            return {"dtype": "int16", "position": int(-np.log2(scale * (128 + abs(shift)) / 2**15) // 1)}
        return {"dtype": self.dtype, "scale": float(scale), "zero_point": MIDDLE[self.dtype] + shift}

    def _name(self, reals, kind):
        name = f"t{len(self.reals)}"
        self.reals[name], self.types[name] = reals, kind
        return name

    def _constant(self, reals, kind):
        name = self._name(reals, kind)
        fields = {key: kind[key] for key in ("dtype", "zero_point", "axis", "position") if key in kind}
        tensor = Tensor(name=name, shape=reals.shape, scales=np.ravel(kind.get("scale", [])).tolist(), **fields)
        self.files[f"{name}.npy"] = npy(tensor.quantise(reals))
        self.definition["constants"][name] = {**kind, "file": f"{name}.npy"}
        return name


def prober(context, target="sim"):
    target = DEFAULTS.target(target)
    return Prober(context, target, DEFAULTS.policy, LoggingDevice(context.device(target), Path(LOGS.name)))


def simulate(context, graph, target="sim", frames=None):
    """The build's own steps, with one compile. Returns the comparison with the chip's reference, and its rules."""
    graph, device = run_passes(graph), prober(context, target)
    check_plan(lower(graph), graph, "the plan")
    compiled = device.compile(graph)
    vectors = reference_vectors(
        compiled.reference, all_vectors(graph, "", [("f.npz", format_npz(frames))] if frames else [])
    )
    found = graph.pack(graph.outputs, device.run(graph, compiled.nbg, graph.unpack(graph.inputs, vectors.inputs)))
    check_results(compiled.reference, vectors, found, lambda: device)
    return compare(graph, vectors.expected, found), [step.unit.rule for step in compiled.reference.steps]
