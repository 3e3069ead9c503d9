"""Let LiteRT work out a model's shapes, as it does when it loads one. Those in the file may be open, or stale."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from npuseal.frontends.tflite import litert
from npuseal.frontends.tflite.model import NUMPY_TYPES, Model, Operator, Tensor
from npuseal.graph.model import Array, Shape

ONLY_READ_SHAPES = {"RANK", "SHAPE", "ZEROS_LIKE"}


def resolve(model: Model, shapes: Mapping[str, Shape]) -> Model:
    """With its inputs' `shapes`, every tensor's shape is fixed, and what follows from shapes alone is a constant."""
    wanted, unknown = list(model.inputs), set[Tensor]()
    for operator in model.operators:
        if not operator.is_custom and unknown.isdisjoint(operator.inputs):
            wanted += [each for each in operator.outputs if each.dtype in NUMPY_TYPES]
        else:
            unknown.update(operator.outputs)
    frame = {x.name: made_up(x, shapes[x.name]) for x in model.inputs}
    (values,) = litert.run(model, model.inputs, wanted, [frame])
    resolved = {each: replace(each, shape=values[each.name].shape) for each in wanted}
    operators = []
    for old in model.operators:
        operator = replace(old, inputs=tuple(x and resolved.get(x, x) for x in old.inputs))
        if _is_constant(operator) and all(y.name in values for y in old.outputs):
            resolved |= {y: replace(resolved[y], data=values[y.name]) for y in old.outputs}
        else:
            operators.append(replace(operator, outputs=tuple(resolved.get(y, y) for y in old.outputs)))
    tensors, inputs, outputs = (
        tuple(resolved.get(each, each) for each in some) for some in (model.tensors, model.inputs, model.outputs)
    )
    return replace(model, tensors=tensors, inputs=inputs, outputs=outputs, operators=tuple(operators))


def _is_constant(operator: Operator) -> bool:
    are_constant = [x.data is not None or x.unreadable == "sparse" for x in filter(None, operator.inputs)]
    is_pure = bool(operator.outputs and are_constant) and not operator.kind.startswith(("RANDOM", "MULTINOMIAL"))
    return is_pure and (all(are_constant) or operator.kind in ONLY_READ_SHAPES)


def made_up(x: Tensor, shape: Shape) -> Array:
    """Positive numbers, which every operator takes."""
    return np.full(shape, min((*x.zero_points, 0)[0] + 1, 127), x.dtype if x.dtype in NUMPY_TYPES else bytes)
