"""Every operation, found by its class's name in this folder's modules. Names and axes follow ONNX."""

import contextlib
import importlib
import inspect
import pkgutil
from typing import NamedTuple

from npuseal.backend.plan import Kernel, Plan
from npuseal.errors import InputError
from npuseal.graph.definition import FieldError
from npuseal.graph.model import Graph, Node
from npuseal.graph.ops.base import Operation
from npuseal.schema import validate

OPERATIONS: dict[str, type[Operation]] = {
    name: member
    for module in pkgutil.iter_modules(__path__)
    for name, member in vars(importlib.import_module(f"{__name__}.{module.name}")).items()
    if inspect.isclass(member) and issubclass(member, Operation) and hasattr(member, "kernels")
}
KERNELS: dict[str, Kernel] = {kernel.name: kernel for each in OPERATIONS.values() for kernel in each.kernels}
# A guess at a contract's multiplications for each input value: about what ResNet-18 takes.
UNSEEN_WORK = 12_000


def operation_of(node: Node) -> Operation:
    return validate(OPERATIONS[node.op], node.attributes, f"node {node.name!r}")


def check_stored(graph: Graph) -> None:
    """Hold a graph that was read from JSON to the rules that a definition is held to."""
    for tensor in graph.tensors:
        if tensor.offset is not None and not 0 <= tensor.offset <= len(graph.weights) - tensor.nbytes:
            raise InputError(f"graph {graph.name}: the constant {tensor.name!r} lies outside constants.bin")
    for node in graph.nodes:
        operation, inputs, outputs = operation_of(node), graph.select(node.inputs), graph.select(node.outputs)
        with contextlib.suppress(FieldError):
            if len(inputs) in operation.arity and [operation.shape(inputs)] == [each.shape for each in outputs]:
                operation.check_types(inputs, outputs[0])
                continue
        raise InputError(f"graph {graph.name}: the node {node.name!r} breaks the rules of {node.op}")


def lower(graph: Graph) -> Plan:
    plan = Plan(graph)
    for node in graph.nodes:
        operation_of(node).lower(plan, graph.select(node.inputs), graph.by_name[node.outputs[0]])
    return plan


class Timeouts(NamedTuple):
    compile_seconds: int
    frame_seconds: int


def timeouts(graph: Graph) -> Timeouts:
    """When to call it a hang: several times what the slowest device, the simulator, was seen to take."""
    work = sum(operation_of(n).cost(graph.select(n.inputs), graph.by_name[n.outputs[0]]) for n in graph.nodes)
    if graph.is_contract:
        work = UNSEEN_WORK * sum(tensor.size for tensor in graph.select(graph.inputs))
    frame = 30 + len(graph.nodes) + work // 1_000_000
    return Timeouts(frame + 90 + 30 * len(graph.nodes), frame)
