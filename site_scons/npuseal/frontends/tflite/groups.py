"""Some converters write a grouped convolution as a SPLIT, a CONV_2D for each group and a CONCATENATION."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npuseal.frontends.tflite.model import Model, Operator, Tensor


def with_grouped_convolutions(model: Model) -> Model:
    """Each is one operator again. Those that it stands for are left for the translation to drop."""
    writers = {y: operator for operator in model.operators for y in operator.outputs}
    readers = Counter([*model.outputs, *(x for operator in model.operators for x in operator.inputs)])
    operators, tensors = [], list(model.tensors)
    for operator in model.operators:
        groups = [writers[x] for x in operator.inputs if x in writers and readers[x] == 1]
        split = writers.get(groups[0].inputs[0]) if groups and groups[0].inputs and groups[0].inputs[0] else None
        if split and _is_grouped(split, groups, operator):
            name = operator.outputs[0].name
            tensors += (_joined([each.inputs[index] for each in groups], f"{name}/groups{index}") for index in (1, 2))
            operators.append(replace(groups[0], inputs=(split.inputs[1], *tensors[-2:]), outputs=operator.outputs))
        else:
            operators.append(operator)
    return replace(model, operators=tuple(operators), tensors=tuple(tensors))


def _is_grouped(split: Operator, groups: Sequence[Operator], concatenation: Operator) -> bool:
    def form(x: Tensor | None) -> object:
        return x and (x.dtype, x.shape, any(x.zero_points), x.axis, x.data is not None)

    if (split.kind, concatenation.kind, len(concatenation.inputs)) != ("SPLIT", "CONCATENATION", len(groups)):
        return False
    y, first = concatenation.outputs[0], groups[0]
    forms = {(each.kind, each.options, *map(form, each.inputs[1:])) for each in groups}
    results = {(each.outputs[0].scales, each.outputs[0].zero_points) for each in groups}
    has_constants = len(first.inputs) == 3 and all(
        x and x.data is not None and not any(x.zero_points) for x in first.inputs[1:]
    )
    is_by_channel = (
        concatenation.options.axis in {3, -1} and (x := split.inputs[-1]) and x.shape[:3] == split.outputs[0].shape[:3]
    )
    is_plain = first.kind == "CONV_2D" and not concatenation.options.fused_activation_function
    is_in_order = tuple(each.inputs[0] for each in groups) == split.outputs
    return bool(
        len(forms) == 1
        and results == {(y.scales, y.zero_points)}
        and has_constants
        and is_by_channel
        and is_plain
        and is_in_order
    )


def _joined(parts: Sequence[Tensor | None], name: str) -> Tensor:
    given = [each for each in parts if each]
    data = np.concatenate([np.asarray(each.data) for each in given])
    scales = tuple(float(s) for each in given if each.scales for s in np.broadcast_to(each.scales, each.shape[0]))
    return Tensor(name, given[0].dtype, data.shape, scales, (0,) * len(scales), data=data)
