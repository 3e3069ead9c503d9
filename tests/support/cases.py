"""A small graph for each operation and each of its forms, as functions of a Sketch."""


def conv(s, shape, filters, *, axis=None, bias=True, **attributes):
    x, weights = s.input(*shape), s.constant(*filters, axis=axis)
    return s.node("Conv", x, weights, *([s.bias(filters[0], x, weights)] if bias else []), **attributes)


def gemm(s, *, axis=None, transposed=1):
    x, weights = s.input(2, 24), s.constant(*(10, 24)[:: 1 if transposed else -1], axis=axis)
    return s.node("Gemm", x, weights, s.bias(10, x, weights), transB=transposed)


def gru(s):
    x, state = s.input(1, 12), s.input(1, 8, scale=1 / 128)
    weights, recurrent = s.constant(24, 12), s.constant(24, 8)
    biases = s.bias(24, x, weights), s.bias(24, state, recurrent)
    return s.node("GRUCell", x, state, weights, recurrent, *biases, like=state, linear_before_reset=1)


def gru_without_input_bias(s):
    x, state = s.input(1, 12), s.input(1, 8, scale=1 / 128)
    weights, recurrent = s.constant(24, 12), s.constant(24, 8)
    bias = s.bias(24, state, recurrent)
    return s.node("GRUCell", x, state, weights, recurrent, None, bias, like=state, linear_before_reset=1)


def positive(s, *shape):
    x = s.input(*shape)
    s.reals[x] = abs(s.reals[x]) * 2 + 0.01
    s.definition["inputs"][x] |= {} if s.dtype == "float16" else {"zero_point": -128 * (s.dtype == "int8")}
    return x


def transposed(s, shape, filters, *, axis=None, **attributes):
    x, weights = s.input(*shape), s.constant(*filters, axis=axis)
    return s.node(
        "ConvTranspose", x, weights, s.bias(filters[1] * attributes.get("group", 1), x, weights), **attributes
    )


def arg_max(s):
    y = s.node("ArgMax", s.input(2, 9, 3), axis=1)
    s.types[y].clear()
    s.types[y]["dtype"] = "int32"
    return y


def normalised(s):
    x, scale, bias = s.input(2, 3, 24), *(s.floats(24) for _ in range(2))
    return s.node("LayerNormalization", x, scale, bias)


def resized(s, sizes, places):
    return moved(s, "Resize", sizes=sizes, mode="linear", coordinate_transformation_mode=places)


def retyped(s):
    x = s.input(300)
    s.dtype = {"uint8": "int8", "int8": "uint8"}.get(s.dtype, s.dtype)
    return s.node("Requantize", x)


def moved(s, op, **attributes):
    return s.node(op, x := s.input(2, 3, 4, 5), like=x, **attributes)


def many_axes(shape):
    """What the vendor gets wrong or refuses, unless the axes are folded."""
    rest = [0] * (len(shape) - 3)

    def case(op, **attributes):
        return lambda s: s.node(op, x := s.input(*shape), like=x, **attributes)

    return {
        "Sigmoid": lambda s: s.node("Sigmoid", s.input(*shape)),
        "Gather": case("Gather", axis=-1, indices=[3, 0, 0, 2, 1]),
        "Tile": case("Tile", repeats=[1, 2, *[1] * len(rest), 2]),
        "Pad": case("Pad", pads=[1, 0, 1, *rest, 0, 0, 0, *rest]),
        "Pad-reflect": case("Pad", pads=[0, 1, *rest, 2, 0, 0, *rest, 0], mode="reflect"),
        "Slice": case("Slice", starts=[1, 1], ends=[3, 4], axes=[1, -1]),
        "Split": lambda s: s.split(s.input(*shape), axis=1, split=[1, 2]),
        "Concat": lambda s: s.node("Concat", x := s.input(*shape), s.constant(*shape), like=x, axis=1),
        "ReduceMean": case("ReduceMean", axes=[1], keepdims=0),
    }


MANY_AXES = {
    f"{name}-{'x'.join(map(str, shape))}": build
    for shape in ((1, 3, 1, 1, 4), (2, 3, 2, 2, 3, 4))
    for name, build in many_axes(shape).items()
}
CASES = {
    **{op: lambda s, op=op: s.node(op, s.input(2, 150)) for op in ("Erf", "Sigmoid", "Tanh", "Relu")},
    "LeakyRelu": lambda s: s.node("LeakyRelu", s.input(300), alpha=0.2),
    "Clip": lambda s: s.node("Clip", s.input(300), min=-0.5, max=2),
    "Clip-unbounded": lambda s: s.node("Clip", s.input(300)),
    "Add": lambda s: s.node("Add", s.input(2, 3, 16), s.constant(3, 1, scale=0.01)),
    "Sub": lambda s: s.node("Sub", s.input(16), s.input(4, 16, scale=0.013)),
    "Mul": lambda s: s.node("Mul", s.input(1, 4, 6, 6), s.input(1, 4, 1, 1)),
    "Conv": lambda s: conv(s, (1, 3, 9, 12), (4, 3, 3, 2), strides=[1, 2], pads=[1, 0, 2, 1]),
    "Conv-dilated": lambda s: conv(s, (2, 3, 10, 12), (4, 3, 3, 3), dilations=[2, 3], bias=False),
    "Conv-1d": lambda s: conv(s, (1, 4, 21), (6, 4, 3), strides=[2], pads=[2, 0]),
    "Conv-depthwise": lambda s: conv(s, (1, 4, 8, 8), (8, 1, 3, 3), group=4, pads=[1, 1, 1, 1]),
    "Conv-depthwise-1d": lambda s: conv(s, (1, 4, 16), (4, 1, 3), group=4, dilations=[2]),
    "Conv-per-channel": lambda s: conv(s, (1, 4, 6, 6), (4, 1, 3, 3), group=4, axis=0),
    "Gemm": gemm,
    "Gemm-untransposed": lambda s: gemm(s, transposed=0),
    "Gemm-per-channel": lambda s: gemm(s, axis=1, transposed=0),
    "MatMul": lambda s: s.node("MatMul", s.input(2, 4, 8), s.input(2, 8, 5)),
    "MatMul-broadcast": lambda s: s.node("MatMul", s.input(2, 4, 8), s.input(8, 5)),
    "MatMul-constant": lambda s: s.node("MatMul", s.input(2, 4, 8), s.constant(8, 5)),
    "MaxPool": lambda s: s.node("MaxPool", s.input(1, 3, 9, 8), kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]),
    "MaxPool-1d": lambda s: s.node("MaxPool", s.input(1, 3, 9), kernel_shape=[2], strides=[2]),
    "AveragePool": lambda s: s.node("AveragePool", s.input(1, 3, 8, 8), kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    "AveragePool-counting-pads": lambda s: s.node(
        "AveragePool", s.input(1, 3, 8, 8), kernel_shape=[3, 2], pads=[1, 1, 1, 0], count_include_pad=1
    ),
    "GlobalAveragePool": lambda s: s.node("GlobalAveragePool", x := s.input(1, 6, 5, 7), like=x),
    "Softmax": lambda s: s.node("Softmax", s.input(3, 10)),
    "Softmax-axis": lambda s: s.node("Softmax", s.input(2, 5, 3), axis=1),
    "Reshape": lambda s: moved(s, "Reshape", shape=[0, -1, 6]),
    "Transpose": lambda s: moved(s, "Transpose", perm=[0, 2, 3, 1]),
    "Slice": lambda s: moved(s, "Slice", starts=[1, -4], ends=[3, 99], axes=[1, -1], steps=[1, 2]),
    "Concat": lambda s: s.node("Concat", s.input(2, 3, 4), s.input(2, 1, 4, scale=0.02), s.constant(2, 2, 4), axis=1),
    "Split": lambda s: s.split(s.input(2, 7, 3), axis=1, split=[2, 1, 4]),
    **{
        op: lambda s, op=op: s.node(op, s.input(2, 150))
        for op in ("Abs", "Neg", "Exp", "Elu", "HardSwish", "Swish", "Mish", "Softplus", "Gelu")
    },
    **{op: lambda s, op=op: s.node(op, positive(s, 300)) for op in ("Sqrt", "Log")},
    "HardSigmoid": lambda s: s.node("HardSigmoid", s.input(300), alpha=0.25, beta=0.375),
    "Gelu-tanh": lambda s: s.node("Gelu", s.input(300), approximate="tanh"),
    **{op: lambda s, op=op: s.node(op, s.input(3, 16), s.input(16, scale=0.02)) for op in ("Min", "Max", "Div")},
    "Pow": lambda s: s.node("Pow", positive(s, 3, 16), s.constant(16, scale=0.01)),
    "PRelu": lambda s: s.node("PRelu", s.input(1, 4, 5, 6), s.constant(4, 1, 1)),
    "ReduceMean": lambda s: s.node("ReduceMean", s.input(2, 5, 6), axes=[1]),
    "ReduceSum": lambda s: s.node("ReduceSum", s.input(2, 5, 6), axes=[1], keepdims=0),
    "ReduceMax": lambda s: s.node("ReduceMax", s.input(2, 3, 5, 6), axes=[1, 3]),
    "ReduceMin": lambda s: s.node("ReduceMin", s.input(20, 5, 6), axes=[2], keepdims=0),
    "ArgMax": arg_max,
    "LayerNormalization": normalised,
    "Pad": lambda s: moved(s, "Pad", pads=[0, 1, 0, 2, 0, 2, 1, 0], constant_value=0.5),
    "Pad-channels": lambda s: moved(s, "Pad", pads=[0, 1, 0, 0, 0, 2, 0, 0]),
    **{
        f"Pad-{mode}": lambda s, mode=mode: moved(s, "Pad", pads=[0, 0, 1, 2, 0, 0, 3, 1], mode=mode)
        for mode in ("reflect", "edge")
    },
    "Tile": lambda s: moved(s, "Tile", repeats=[1, 2, 1, 3]),
    "Gather": lambda s: moved(s, "Gather", axis=2, indices=[3, 0, 0, -2, 1]),
    "Gather-last": lambda s: moved(s, "Gather", axis=-1, indices=[3, 0, 0, -2, 1, 4]),
    "DepthToSpace": lambda s: s.node("DepthToSpace", x := s.input(1, 8, 3, 5), like=x, blocksize=2),
    "DepthToSpace-CRD": lambda s: s.node("DepthToSpace", x := s.input(1, 18, 3, 5), like=x, blocksize=3, mode="CRD"),
    "SpaceToDepth": lambda s: s.node("SpaceToDepth", x := s.input(1, 3, 4, 6), like=x, blocksize=2),
    "Resize": lambda s: moved(s, "Resize", sizes=[8, 15]),
    **{
        f"Resize-{each}": lambda s, each=each: resized(s, [7, 10], each)
        for each in ("half_pixel", "align_corners", "asymmetric")
    },
    "Conv-grouped": lambda s: conv(s, (1, 6, 7, 8), (4, 3, 3, 3), group=2, pads=[1, 0, 1, 1]),
    "Conv-depthwise-far": lambda s: conv(s, (1, 4, 20, 20), (4, 1, 3, 3), group=4, dilations=[6, 6], pads=[2] * 4),
    "ConvTranspose": lambda s: transposed(s, (1, 3, 5, 6), (3, 4, 4, 3), strides=[2, 2], pads=[1, 0, 1, 1]),
    "ConvTranspose-uneven": lambda s: transposed(
        s,
        (1, 4, 3, 6),
        (4, 3, 2, 5),
        strides=[1, 2],
        dilations=[2, 1],
        pads=[0, 2, 0, 2],
        output_padding=[0, 1],
        group=2,
    ),
    "ConvTranspose-1d": lambda s: transposed(s, (2, 3, 7), (3, 2, 4), strides=[3]),
    "Requantize": retyped,
    "GRUCell": gru,
    "GRUCell-without-input-bias": gru_without_input_bias,
}
