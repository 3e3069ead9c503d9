"""What each operation means. Every one is found by its class's name in this folder. Names and axes follow ONNX."""

import importlib
import inspect
import pkgutil

from npuseal.graph.model import Node
from npuseal.graph.ops.base import Operation
from npuseal.schema import validate

OPERATIONS: dict[str, type[Operation]] = {
    name: member
    for module in pkgutil.iter_modules(__path__)
    for name, member in vars(importlib.import_module(f"{__name__}.{module.name}")).items()
    if inspect.isclass(member) and issubclass(member, Operation) and not inspect.isabstract(member)
}


def operation_of(node: Node) -> Operation:
    return validate(OPERATIONS[node.op], node.attributes, f"node {node.name!r}")
