"""TIM-VX's kernels and what each computes. Plans are checked by these meanings, which share no code with lowering.

Arguments count axes from the innermost, the reverse of NumPy: a pair is (width, height).
"""

import functools

import numpy as np

from npuseal.backend.kernel import Kernel, Parameter, kernel
from npuseal.errors import InputError
from npuseal.graph.model import Array, Shape
from npuseal.graph.ops import OPERATIONS, activations, arithmetic, layout, matrices, reductions, resampling, windows

PAIR = "const std::array<uint32_t, 2>&"
SIZES = "const std::vector<uint32_t>&"
WHCN = "DataLayout layout = DataLayout::WHCN"


def _pads(pad: Shape) -> Shape:
    left, right, top, bottom = pad
    return top, left, bottom, right


@kernel("DataConvert")
def convert(x: Array) -> Array:
    return x


@kernel("Multiply", "float scale = 1.0f")
def multiply(a: Array, b: Array) -> Array:
    return np.asarray(a * b)


@kernel("Softmax", "float beta = 1.0f", "int32_t axis")
def softmax(x: Array, *, axis: int) -> Array:
    return activations.Softmax(axis=axis).evaluate(x.T).T


@kernel("Reshape", f"{SIZES} size")
def reshape(x: Array, *, size: Shape) -> Array:
    return x.reshape(size[::-1])


@kernel("Transpose", f"{SIZES} perm")
def transpose(x: Array, *, perm: Shape) -> Array:
    return x.T.transpose(perm).T


@kernel("Concat", "uint32_t axis", "int count")
def concat(*inputs: Array, axis: int, count: int) -> Array:
    if count != len(inputs):
        raise ValueError(f"it is told of {count} inputs, and has {len(inputs)}")
    return np.concatenate([x.T for x in inputs], axis).T


@kernel("Split", "uint32_t axis", "std::vector<uint32_t> slices")
def split(x: Array, *, axis: int, slices: Shape) -> list[Array]:
    return [piece.T for piece in layout.Split(axis=axis, split=slices).evaluate(x.T)]


@kernel(
    "StridedSlice",
    *(f"std::vector<int32_t> {name}" for name in ("begin", "end", "stride")),
    *(f"int32_t {name} = 0" for name in ("begin_mask", "end_mask", "shrink_mask")),
)
def strided_slice(x: Array, *, begin: Shape, end: Shape, stride: Shape) -> Array:
    return x.T[tuple(slice(*bounds) for bounds in zip(begin, end, stride, strict=True))].T


@kernel("FullyConnected", "uint32_t axis = 0u", "uint32_t units")
def fully_connected(x: Array, weights: Array, bias: Array | None = None, *, units: int) -> Array:
    return matrices.Gemm(transB=1).evaluate(x, weights, bias).reshape(len(x), units)


@kernel("Matmul", *(f"bool {name} = false" for name in ("transpose_a", "transpose_b", "adjoint_a", "adjoint_b")))
def matmul(a: Array, b: Array) -> Array:
    return np.asarray(a @ b)


@kernel(
    "GRUCell",
    "uint32_t units",
    "GRUCell::ActivationType activation = GRUCell::kTANH",
    "GRUCell::ActivationType recurrent_activation = GRUCell::kSIGMOID",
    "bool reset_after",
)
def gru_cell(x: Array, state: Array, *gates: Array, units: int, reset_after: int) -> list[Array]:
    """It takes three gates each of W, R, Wb and Rb, and writes the same values as its output and as its state."""
    if not reset_after or len(gates) != 12:
        raise ValueError("expected reset_after, and twelve constants")
    joined = (np.concatenate(gates[start : start + 3]) for start in range(0, 12, 3))
    return [matrices.GRUCell().evaluate(x, state, *joined).reshape(len(x), units)] * 2


@kernel(
    "Conv2d",
    *("std::array<uint32_t, 4> pad", f"{PAIR} stride", f"{PAIR} dilation", "int32_t multiplier"),
    *(WHCN, "DataLayout kernel_layout = DataLayout::WHIcOc"),
)
def conv2d(
    x: Array, weights: Array, bias: Array | None = None, *, pad: Shape, stride: Shape, dilation: Shape, multiplier: int
) -> Array:
    """With a multiplier it is depthwise, and its filters lie along their second axis."""
    if multiplier:
        weights = weights.swapaxes(0, 1)
    group = len(weights) // multiplier if multiplier else 1
    return windows.Conv(pads=_pads(pad), strides=stride[::-1], dilations=dilation[::-1], group=group).evaluate(
        x, weights, bias
    )


def _pool(kind: str, operation: type[windows.Pool], **attributes: int) -> Kernel:
    @kernel(
        f"Pool2d_{kind}",
        *(f"PoolType type = PoolType::{kind}", "const std::array<uint32_t, 4>& pad", f"{PAIR} size", f"{PAIR} stride"),
        *("RoundType rounding = RoundType::FLOOR", WHCN),
    )
    def pool(x: Array, *, pad: Shape, size: Shape, stride: Shape) -> list[Array]:
        return operation(pads=_pads(pad), kernel_shape=size[::-1], strides=stride[::-1], **attributes).results([x])

    return pool


max_pool = _pool("MAX", windows.MaxPool)
average_pool = _pool("AVG", windows.AveragePool, count_include_pad=1)
average_pool_without_padding = _pool("AVG_ANDROID", windows.AveragePool, count_include_pad=0)


@kernel("Div", "float scale = 1.0f")
def divide(a: Array, b: Array) -> list[Array]:
    return arithmetic.Div().results([a, b])


minimum, maximum = kernel("Minimum")(np.minimum), kernel("Maximum")(np.maximum)


@kernel("Gelu", "bool approximate")
def gelu(x: Array, *, approximate: int) -> Array:
    return activations.Gelu(approximate="tanh" if approximate else "none").evaluate(x)


@kernel("SoftRelu")
def softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(0, x))


@kernel("Prelu", "int axis = 0")
def prelu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, x * slope, x)


def _reduction(operation: type[reductions.Reduction]) -> Kernel:
    @kernel(operation.__name__, "const std::vector<int32_t>& axes", "bool keep_dims = true")
    def reduce(x: Array, *, axes: Shape) -> Array:
        return operation(axes=axes).evaluate(x.T).T

    return reduce


reduce_mean, reduce_sum = _reduction(reductions.ReduceMean), _reduction(reductions.ReduceSum)
reduce_max, reduce_min = _reduction(reductions.ReduceMax), _reduction(reductions.ReduceMin)


@kernel("ArgMax", "int32_t axis")
def arg_max(x: Array, *, axis: int) -> Array:
    return np.asarray(x.T.argmax(axis).T, np.float64)


@kernel("LayerNormalization", "int32_t axis = 0", "float epsilon")
def layer_normalisation(x: Array, bias: Array, scale: Array, *, epsilon: float) -> Array:
    return reductions.LayerNormalization(epsilon=epsilon).evaluate(x, scale, bias)


def _padding(name: str, mode: str) -> Kernel:
    @kernel(
        f"PadV2_{name}",
        f"{SIZES} front",
        f"{SIZES} back",
        "float value",
        f"PadV2::pad_mode_type mode = PadV2::PAD_MODE_{name}",
    )
    def pad(x: Array, *, front: Shape, back: Shape, value: float) -> Array:
        return (
            resampling.Pad.model_validate({"pads": front + back, "mode": mode, "constant_value": value}).evaluate(x.T).T
        )

    return pad


pad_constant, pad_reflect, pad_edge = (_padding(mode.upper(), mode) for mode in ("constant", "reflect", "edge"))


@kernel("Tile", "const std::vector<int32_t>& multiples")
def tile(x: Array, *, multiples: Shape) -> Array:
    return np.tile(x.T, multiples).T


@kernel("Gather", "int axis", "int batch_dims = 0")
def gather(x: Array, indices: Array, *, axis: int) -> Array:
    return x.T.take(indices.astype(int), axis).T


def _depth_to_space(mode: str) -> Kernel:
    @kernel(
        f"DepthToSpace_{mode}", "int size", f"DepthToSpace::depth2space_mode mode = DepthToSpace::{mode}_mode", WHCN
    )
    def depth_to_space(x: Array, *, size: int) -> Array:
        return resampling.DepthToSpace.model_validate({"blocksize": size, "mode": mode}).evaluate(x)

    return depth_to_space


depth_to_space_dcr, depth_to_space_crd = _depth_to_space("DCR"), _depth_to_space("CRD")


@kernel("SpaceToDepth", "std::vector<int> sizes", WHCN)
def space_to_depth(x: Array, *, sizes: Shape) -> Array:
    (size,) = set(sizes)
    return resampling.SpaceToDepth(blocksize=size).evaluate(x)


def _resize(name: str, mode: str) -> Kernel:
    @kernel(
        f"Resize_{name}",
        *(f"ResizeType type = ResizeType::{name}", "float factor = 0.0f", "bool align_corners", "bool half_pixel"),
        *("int height", "int width", WHCN),
    )
    def resize(x: Array, *, align_corners: int, half_pixel: int, height: int, width: int) -> Array:
        places = "align_corners" if align_corners else "half_pixel" if half_pixel else "asymmetric"
        attributes = {"sizes": (height, width), "mode": mode, "coordinate_transformation_mode": places}
        return resampling.Resize.model_validate(attributes).evaluate(x)

    return resize


resize_nearest, resize_linear = _resize("NEAREST_NEIGHBOR", "nearest"), _resize("BILINEAR", "linear")

DECLARED = {each.name: each for each in list(globals().values()) if isinstance(each, Kernel)}


@functools.cache
def kernel_named(name: str) -> Kernel:
    """A kernel declared here, or else the one that has an operation's own name and takes its attributes in order."""
    if name in DECLARED:
        return DECLARED[name]
    if name not in OPERATIONS:
        raise InputError(f"this npuseal does not know the kernel {name!r}", "Upgrade it.")
    operation = OPERATIONS[name]
    parameters = tuple(
        Parameter("float" if field.annotation is float else "int32_t", attribute)
        for attribute, field in operation.model_fields.items()
    )
    return Kernel(name, parameters, lambda *inputs, **arguments: operation(**arguments).results(inputs))
