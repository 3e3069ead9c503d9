"""A TFLite model as plain values."""

from dataclasses import dataclass, field

from npuseal.graph.model import Array, OpenShape, Shape

NUMPY_TYPES = {"bool", "complex64", "complex128", "float16", "float32", "float64"}
NUMPY_TYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str  # unique, and not empty
    dtype: str  # the schema's name in lower case, which is also NumPy's
    shape: Shape
    scales: tuple[float, ...] = ()  # none, one, or one for each index along `axis`
    zero_points: tuple[int, ...] = ()  # as many as the scales
    axis: int = 0
    data: Array | None = None  # of a constant
    unreadable: str = ""  # what kind of tensor it is, if neither its data nor an operator gives its value
    index: int = -1  # among its subgraph's
    open_shape: OpenShape = ()


@dataclass(frozen=True)
class Options:
    """The fields of the schema's option tables, under their own names. Where a table is left out, they are zero."""

    fused_activation_function: int = 0
    padding: int = 0
    stride_h: int = 0
    stride_w: int = 0
    dilation_h_factor: int = 0
    dilation_w_factor: int = 0
    filter_height: int = 0
    filter_width: int = 0
    weights_format: int = 0
    axis: int = 0
    alpha: float = 0
    beta: float = 0
    adj_x: bool = False
    adj_y: bool = False
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    offset: bool = False
    keep_dims: bool = False
    align_corners: bool = False
    half_pixel_centers: bool = False
    approximate: bool = False
    block_size: int = 0
    mode: int = 0
    batch_dims: int = 0
    cell_clip: float = 0
    time_major: bool = False
    container: bytes | None = None
    shared_name: bytes | None = None
    init_subgraph_index: int = 0


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str  # such as CONV_2D, or a custom operator's own name
    is_custom: bool
    inputs: tuple[Tensor | None, ...]  # None where one is omitted
    outputs: tuple[Tensor, ...]
    options: Options
    custom_options: bytes = b""
    body: tuple["Operator", ...] = ()  # what a CALL_ONCE runs


@dataclass(frozen=True)
class Model:
    """One subgraph of a file. A tensor is written once, before any operator reads it."""

    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    index: int
    source: str  # what messages call the file
    data: bytes = field(repr=False)
    signature: str = ""  # the one that it is, if the file has several
