"""A graph in TIM-VX's terms: the tensors to create and the kernels to construct, in order.

A bundle seals it as plan.json, and its constants as plan.bin, just as bin/compile holds them.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from pydantic import Field, StrictFloat, StrictInt, model_validator

from npuseal.backend.kernel import Argument, Kernel
from npuseal.graph.model import Graph, Shape, Tensor
from npuseal.graph.storage import Packer, StoredTensor
from npuseal.schema import Model, canonical

T = TypeVar("T")
Role = Literal["input", "output", "constant", "transient"]


def vendor_order(values: Sequence[T]) -> tuple[T, ...]:
    """TIM-VX counts axes from the innermost."""
    return tuple(reversed(values))


def vendor_axis(axis: int, rank: int) -> int:
    return rank - 1 - axis % rank


class PlanTensor(StoredTensor):
    """Its shape is in NumPy's order. One that only passes between the steps of a node has an empty name."""

    role: Role


class Step(Model):
    node: str  # the name of the graph's node that it is a part of
    kernel: str
    inputs: tuple[StrictInt, ...]  # indexes of the plan's tensors
    outputs: tuple[StrictInt, ...]
    arguments: dict[str, StrictInt | StrictFloat | tuple[StrictInt, ...]]


class Plan(Model):
    format: Literal[1] = 1
    tensors: tuple[PlanTensor, ...]  # the inputs and the outputs come first: an NBG has them in order of creation
    steps: tuple[Step, ...]
    weights: Any = Field(default=b"", exclude=True, repr=False)

    @model_validator(mode="after")
    def _has_its_tensors(self) -> "Plan":
        if any(not 0 <= index < len(self.tensors) for step in self.steps for index in step.inputs + step.outputs):
            raise ValueError("a step names a tensor that the plan does not have")
        return self

    def files(self) -> dict[str, bytes]:
        return {"plan.json": canonical(self), "plan.bin": bytes(self.weights)}

    def describe(self) -> str:
        lines = [
            f"%{index} {each.role} {each.name}".rstrip() + f": {each.load(None).describe()}"
            for index, each in enumerate(self.tensors)
        ]
        for step in self.steps:
            operands = [*(f"%{index}" for index in step.inputs), *(f"{k}={v}" for k, v in step.arguments.items())]
            lines.append(f"{', '.join(f'%{index}' for index in step.outputs)} = {step.kernel}({', '.join(operands)})")
        return "\n".join(lines)


class PlanBuilder:
    def __init__(self, graph: Graph, chip_faults: Sequence[str] = ()) -> None:
        self.graph, self.chip_faults = graph, chip_faults
        self.node = ""  # the one that is being lowered
        self._packer = Packer()
        self._tensors: list[PlanTensor] = []
        self._steps: list[Step] = []
        self._writers: dict[int, Step] = {}
        self._indexes: dict[int, tuple[int, Tensor]] = {}  # by identity, as temporaries may be equal
        for tensor in graph.select(graph.inputs):
            self._index(tensor, "input")
        for tensor in graph.select(graph.outputs):
            self._index(tensor, "output")

    def add(
        self, kernel: Kernel, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], **arguments: Argument
    ) -> None:
        """Inputs that are left out must be the last ones."""
        list(kernel.words(arguments))  # a wrong type is refused here, where the lowering can be seen
        reads, writes = (tuple(self._index(each) for each in some if each) for some in (inputs, outputs))
        self._steps.append(Step(node=self.node, kernel=kernel.name, inputs=reads, outputs=writes, arguments=arguments))
        self._writers |= dict.fromkeys(writes, self._steps[-1])

    def writer(self, tensor: Tensor) -> Step | None:
        """The step that has written a tensor, unless it is an input or a constant."""
        return self._writers.get(self._indexes[id(tensor)][0]) if id(tensor) in self._indexes else None

    def temporary(self, like: Tensor, shape: Shape) -> Tensor:
        """A tensor between two steps of one node."""
        return like.model_copy(update={"name": "", "shape": shape, "is_constant": False, "data": None})

    def build(self) -> Plan:
        return Plan(tensors=tuple(self._tensors), steps=tuple(self._steps), weights=bytes(self._packer.weights))

    def _index(self, tensor: Tensor, role: Role | None = None) -> int:
        if id(tensor) not in self._indexes:
            self._indexes[id(tensor)] = len(self._tensors), tensor
            role = role or ("constant" if tensor.is_constant else "transient")
            self._tensors.append(PlanTensor.model_construct(**dict(self._packer.store(tensor)), role=role))
        return self._indexes[id(tensor)][0]


def runner_plan(graph: Graph) -> Plan:
    """A runner knows the graph's inputs and outputs, and nothing that lies between them."""
    return PlanBuilder(graph).build()
