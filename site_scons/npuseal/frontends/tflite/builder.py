"""Write ONNX nodes on TFLite tensors, with a DQ before and a Q after wherever a tensor is quantised."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from npuseal.frontends.tflite.model import Tensor
from npuseal.graph.model import Array, Shape, UniqueNames

OPSET = 21  # the first whose Q and DQ have 16 bits
LINEAR = "/linear"  # follows the name of a result, before its fused activation
# The least and greatest result of each activation that is a Clip.
BOUNDS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


class UnsupportedError(Exception):
    """Why an operator has no translation. It names no tensor, so that refusals can be counted by cause."""


def is_quantised(tensor: Tensor) -> bool:
    """False for float32. Raises UnsupportedError unless the tensor is that, or has usable codes."""
    if tensor.unreadable:
        raise UnsupportedError(f"{tensor.unreadable} tensors are not supported")
    if 0 in tensor.shape:
        raise UnsupportedError("empty tensors are not supported")
    if tensor.dtype == "float32":
        return False
    if tensor.dtype not in {"uint8", "int8", "int16"}:
        raise UnsupportedError(f"expected float32, uint8, int8 or int16, found {tensor.dtype}")
    if not tensor.scales or not all(0 < scale < math.inf for scale in tensor.scales):
        raise UnsupportedError(f"expected {tensor.dtype} with a positive scale, found a tensor without one")
    if len(tensor.scales) > 1 and tensor.data is None:
        raise UnsupportedError("only a constant can have a scale for each channel")
    limits = np.iinfo(tensor.dtype)
    if not limits.min <= min(tensor.zero_points) <= max(tensor.zero_points) <= limits.max:
        raise UnsupportedError(f"a zero point is outside the range of {tensor.dtype}")
    return True


class Builder:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.names = UniqueNames({tensor.name for tensor in tensors})
        self.constants = {tensor.name: tensor.data for tensor in tensors if tensor.data is not None}
        self.nodes: list[NodeProto] = []  # of the current operator
        self.label = ""  # the name of the current operator's main node
        self._transposed: dict[tuple[Tensor, Shape], Tensor] = {}
        self._bias_scales: dict[Tensor, tuple[float, ...]] = {}

    def start(self, label: str) -> None:
        self.nodes, self.label = [], label

    def node(self, op: str, inputs: Sequence[str], outputs: Sequence[str], name: str = "", **attributes: Any) -> None:  # noqa: ANN401
        self.nodes.append(helper.make_node(op, inputs, outputs, name or self.names(f"{self.label}/{op}"), **attributes))

    def constant(self, name: str, array: Array) -> str:
        name = self.names(name)
        self.constants[name] = array
        return name

    def like(self, tensor: Tensor, suffix: str, shape: Shape) -> Tensor:
        """A new computed tensor with the type and quantisation of `tensor`, named after the current operator."""
        return replace(tensor, name=self.names(self.label + suffix), shape=shape, data=None)

    def wide(self, like: Tensor, limit: float, shape: Shape) -> Tensor:
        """An inner value up to `limit` in size: in 16 bits, or a float if `like` is one."""
        tensor = self.like(like, "/inner", shape)
        return replace(tensor, dtype="int16", scales=(limit / 2**15,), zero_points=(0,)) if like.scales else tensor

    def convert(self, op: str, codes: Tensor, source: str, result: str, name: str = "") -> None:
        """A QuantizeLinear or DequantizeLinear, in the quantisation of `codes`."""
        shape, attributes = ((-1,), {"axis": codes.axis}) if len(codes.scales) > 1 else ((), {})
        scale = self.constant(f"{codes.name}/scale", np.array(codes.scales, np.float32).reshape(shape))
        zero_point = self.constant(f"{codes.name}/zero_point", np.array(codes.zero_points, codes.dtype).reshape(shape))
        self.node(op, [source, scale, zero_point], [result], name, **attributes)

    def apply(
        self,
        op: str,
        inputs: Sequence[Tensor | Array | None],
        outputs: Sequence[Tensor],
        *,
        activation: str = "NONE",
        is_main: bool = True,
        **attributes: Any,  # noqa: ANN401
    ) -> None:
        """Compute `outputs` by one ONNX operation on real values. An array among `inputs` is a setting."""
        if activation not in {"NONE", "RELU", *BOUNDS}:
            raise UnsupportedError(f"the fused activation {activation} is not supported")
        names = [self._real(each) if isinstance(each, Tensor) else self._setting(each) for each in inputs]
        reals = [each.name if each.dtype == "float32" else self.names(f"{each.name}/real") for each in outputs]
        results = reals if activation == "NONE" else [self.names(self.label + LINEAR)]
        self.node(op, names, results, self.label if is_main else "", **attributes)
        _check_shapes(self.nodes[-1], inputs, outputs)
        if activation == "RELU":
            self.node("Relu", results, reals)
        elif activation in BOUNDS:
            self.node("Clip", [*results, *map(self._setting, bounds_of(activation))], reals)
        for real, output in zip(reals, outputs, strict=True):
            if output.dtype != "float32":
                self.convert("QuantizeLinear", output, real, output.name)

    def reshape(self, x: Tensor, y: Tensor, *, is_main: bool = False) -> None:
        if math.prod(x.shape) != math.prod(y.shape):
            raise UnsupportedError(f"the file gives shape {list(y.shape)} to a result of shape {list(x.shape)}")
        self.apply("Reshape", [x, np.array(y.shape, np.int64)], [y], is_main=is_main)

    def transposed(self, x: Tensor, perm: Shape) -> Tensor:
        """Constants are transposed now, and other tensors by a node."""
        shape = tuple(x.shape[axis] for axis in perm)
        if x.data is None:
            y = self.like(x, "/input", shape)
            self.apply("Transpose", [x], [y], is_main=False, perm=perm)
            return y
        if (x, perm) not in self._transposed:
            data = x.data.transpose(perm)
            name = self.constant(f"{x.name}/transposed", data)
            self._transposed[x, perm] = replace(x, name=name, shape=shape, axis=perm.index(x.axis), data=data)
        return self._transposed[x, perm]

    def bias(self, bias: Tensor, data: Array, scales: tuple[float, ...]) -> Tensor:
        """`bias` with these scales. Converters share equal biases, and one name must have one meaning."""
        is_first = self._bias_scales.setdefault(bias, scales) == scales
        name = bias.name if is_first else self.constant(bias.name, data)
        return replace(bias, name=name, scales=scales, zero_points=(0,) * len(scales), axis=0)

    def floats(self, constant: Tensor, reals: Array) -> Tensor:
        return Tensor(self.constant(constant.name, reals.astype(np.float32)), "float32", constant.shape, data=reals)

    def _real(self, tensor: Tensor) -> str:
        if tensor.dtype == "float32":
            return tensor.name
        real = self.names(f"{tensor.name}/dequantised")
        self.convert("DequantizeLinear", tensor, tensor.name, real)
        return real

    def _setting(self, array: Array | None) -> str:
        return "" if array is None else self.constant(f"{self.label}/setting", array)


def bounds_of(activation: str) -> list[Array]:
    return [np.array(bound, np.float32) for bound in BOUNDS[activation]]


def _check_shapes(node: NodeProto, inputs: Sequence[Tensor | Array | None], outputs: Sequence[Tensor]) -> None:
    """LiteRT works out shapes again as it loads a model, so those in a file can be stale."""
    types, settings = {}, {}
    for name, each in zip(node.input, inputs, strict=True):
        if each is None:
            continue
        if not isinstance(each, Tensor):
            settings[name] = numpy_helper.from_array(each)
        dtype = settings[name].data_type if name in settings else TensorProto.FLOAT
        types[name] = helper.make_tensor_type_proto(dtype, each.shape)
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, settings)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        raise UnsupportedError("the shapes of its inputs do not fit each other or its options") from None
    for name, output in zip(node.output, outputs, strict=True):
        shape = [size.dim_value for size in inferred[name].tensor_type.shape.dim]
        if shape != list(output.shape):
            raise UnsupportedError(f"the file gives shape {list(output.shape)} to a result of shape {shape}")
