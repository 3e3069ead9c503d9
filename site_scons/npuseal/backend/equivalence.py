"""Check that a plan computes its graph, by running both. Nothing here knows how the plan was made.

Each node is tried alone, on seeded operands and without rounding, so that one wrong weight shows, however deep it
lies and whatever the later nodes would hide. Steps that pass values among themselves are then tried with rounding.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from npuseal.backend.kernels import kernel_named
from npuseal.backend.plan import Plan, Step, runner_plan
from npuseal.errors import InputError, RefusedError
from npuseal.graph.model import Array, Graph, Node, Tensor
from npuseal.graph.ops import operation_of
from npuseal.graph.validate import check_tensor

NOISE = 1e-7  # of a code: far more than float64's rounding, and far less than what one weight contributes
SAMPLES = 256  # of each operand, at least
MAX_TRIALS = 16
LARGE = 1 << 22  # values


class _MismatchError(Exception):
    pass


def check_plan(plan: Plan, graph: Graph, source: str) -> None:
    """Raises RefusedError, naming the first node that the plan computes differently."""
    subject = ""
    try:
        checker = _Checker(plan, graph)
        for node in graph.nodes:
            subject = f"{node.op} {node.name!r}: "
            checker.check(node)
    # A kernel's meaning raises whatever NumPy does, when it is given what makes no sense.
    except (_MismatchError, InputError, ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise RefusedError(f"{source} does not compute the graph {graph.name}: {subject}{reason}") from None


class _Checker:
    def __init__(self, plan: Plan, graph: Graph) -> None:
        self.graph, self.random = graph, np.random.default_rng(0)
        self.tensors = [each.load(plan.weights) for each in plan.tensors]
        self.steps: dict[str, list[Step]] = defaultdict(list)
        for step in plan.steps:
            self.steps[step.node].append(step)
        if list(self.steps) != [node.name for node in graph.nodes]:
            raise _MismatchError("expected steps for each of its nodes, in their order")
        ends = runner_plan(graph).tensors
        inner_roles = [("constant" if each.is_constant else "transient") for each in self.tensors[len(ends) :]]
        if plan.tensors[: len(ends)] != ends or [each.role for each in plan.tensors[len(ends) :]] != inner_roles:
            raise _MismatchError("its inputs and outputs are not the graph's")
        written = [index for step in plan.steps for index in step.outputs]
        if sorted(written) != [i for i, each in enumerate(plan.tensors) if each.role in {"output", "transient"}]:
            raise _MismatchError("expected one step to write each tensor that is not an input or a constant")
        self.indexes: dict[str, int] = {}
        for index, tensor in enumerate(self.tensors):
            check_tensor(tensor.model_copy(update={"name": f"%{index}"}))
            is_named = tensor.name and not tensor.is_constant
            if is_named and (tensor != graph.by_name.get(tensor.name) or tensor.name in self.indexes):
                raise _MismatchError(f"its tensor {tensor.name!r} is not the graph's")
            if is_named:
                self.indexes[tensor.name] = index

    def check(self, node: Node) -> None:
        operation, steps, operands = operation_of(node), self.steps[node.name], self.graph.select(node.inputs)
        variables, outputs = [each for each in operands if not each.is_constant], self.graph.select(node.outputs)
        read = {
            index: self.tensors[index] for step in steps for index in step.inputs if self.tensors[index].is_constant
        }
        are_same = all(each == self.graph.by_name.get(each.name) for each in read.values())
        # Where the bytes are equal, no weight needs showing, and float64 would take more memory than the bundle has.
        is_light = are_same and len(steps) == 1 and any(each.size > LARGE for each in read.values())
        given = {x.name: _light(x) if is_light else x.dequantise(x.codes) for x in operands if x.is_constant}
        constants = {index: self.dequantised(each, given) for index, each in read.items()}
        for drawn in self.samples(variables):
            sample = {name: reals.astype(np.float32) for name, reals in drawn.items()} if is_light else drawn
            expected = operation.results([(given | sample).get(name) for name in node.inputs])
            values = constants | {self.indexes[name]: reals for name, reals in sample.items()}
            for rounds in (False, True) if len(steps) > 1 else (False,):
                results = self.run(steps, values, rounds=rounds)
                for tensor, ideal in zip(outputs, expected, strict=True):
                    if not _agrees(tensor, ideal, results[self.indexes[tensor.name]], is_rounded=rounds):
                        raise _MismatchError(f"its steps give other values for {tensor.name!r}")

    def dequantised(self, constant: Tensor, given: dict[str, Array]) -> Array:
        """Most are the graph's own, and large."""
        is_same = constant.name in given and constant == self.graph.by_name[constant.name]
        return given[constant.name] if is_same else constant.dequantise(constant.codes)

    def run(self, steps: Sequence[Step], operands: dict[int, Array], *, rounds: bool) -> dict[int, Array]:
        values = dict(operands)
        for step in steps:
            if not values.keys() >= set(step.inputs):
                raise _MismatchError(f"its {step.kernel} reads a tensor that is none of the node's")
            results = kernel_named(step.kernel).meaning(*(values[index] for index in step.inputs), **step.arguments)
            for index, reals in zip(step.outputs, results if isinstance(results, list) else [results], strict=True):
                if reals.shape != (tensor := self.tensors[index]).shape:
                    raise _MismatchError(f"its {step.kernel} gives {list(reals.shape)}, not {list(tensor.shape)}")
                values[index] = tensor.dequantise(tensor.quantise(reals)) if rounds else reals
        return values

    def samples(self, tensors: Sequence[Tensor]) -> Iterator[dict[str, Array]]:
        """Random operands. Small ones are tried more often, and at both ends of their range."""
        size = min(tensor.size for tensor in tensors)
        for _ in range(min(-(-SAMPLES // size), MAX_TRIALS)):
            yield {tensor.name: tensor.dequantise(self.codes(tensor)) for tensor in tensors}
        for end in (0, 1) if size < 16 * SAMPLES else ():
            yield {tensor.name: np.full(tensor.shape, tensor.span[end]) for tensor in tensors}

    def codes(self, tensor: Tensor) -> Array:
        """Never the zero point, which would hide the weight that it meets."""
        if tensor.is_float:
            return self.random.normal(0, 2, tensor.shape).astype(tensor.dtype)
        limits = np.iinfo(tensor.dtype)
        codes = self.random.integers(limits.min, limits.max, tensor.shape)
        return np.asarray(codes + (codes >= tensor.zero_point))


def _light(constant: Tensor) -> Array:
    """Both sides get the same array, and compute alike if the step is right, so its encoding does not matter."""
    return np.multiply(constant.codes, 2.0**-12, dtype=np.float32)


def _agrees(tensor: Tensor, ideal: Array, found: Array, *, is_rounded: bool) -> bool:
    """A rounded result may take either side of a tie."""
    if is_rounded:
        ideal = np.clip(ideal, *tensor.span)
    code = (
        np.spacing(np.minimum(np.abs(ideal), 2**15).astype(tensor.dtype)) if tensor.is_float else (*tensor.scales, 1)[0]
    )
    return bool(np.all(np.abs(found - ideal) <= np.float64(code) * (NOISE + 0.5 * is_rounded) + 1e-12 * np.abs(ideal)))
