"""Small models with one trait each, as exporters and quantisers write them. ONNX Runtime says what they compute."""

import os
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

from models import Net, run
from npuseal import import_model, runtime
from npuseal.errors import RefusedError
from npuseal.graph.oracle import Oracle
from npuseal.project import Project

IMAGE, SAME = (1, 3, 6, 6), {"pads": [1] * 4}
UINT8 = quantization.QuantType.QUInt8


def chain(*steps, shape=IMAGE, opset=13, dtype="float32"):
    """From the input x through each step: an operation's name, or a function of the net and the last result."""
    net = Net(opset)
    x = net.input("x", shape, dtype)
    for step in steps:
        x = net.node(step, x) if isinstance(step, str) else step(net, x)
    return net.model(*([x] if isinstance(x, str) else x))


def op(kind, *constants, **attributes):
    return lambda net, x: net.node(kind, x, *constants, **attributes)


def weighted(kind, *shapes, **attributes):
    return lambda net, x: net.node(kind, x, *(net.weights(*shape) for shape in shapes), **attributes)


def conv(channels=3, filters=4, **attributes):
    return weighted("Conv", (filters, channels, 3, 3), (filters,), **attributes)


def qdq(zero_point=0, dtype=np.int8, scale=0.03):
    return lambda net, x: net.qdq(x, scale, zero_point, dtype)


def stored(net, shape, dtype=np.int8, scale=0.003, zero_point=0, **axis):
    codes = (net.random.integers(-100, 100, shape) + zero_point).astype(dtype)
    return net.node("DequantizeLinear", codes, np.float32(scale), np.full(np.shape(scale), zero_point, dtype), **axis)


def stored_conv(*bias, **weights):
    def step(net, x):
        biases = [stored(net, [4], np.int32, scale) for scale in bias]
        return net.node("Conv", x, stored(net, (4, 3, 3, 3), **weights), *biases)

    return step


def between_q_and_dq(step, zero_point):
    return (
        op("QuantizeLinear", np.float32(0.03), zero_point),
        step,
        op("DequantizeLinear", np.float32(0.03), zero_point),
    )


def attention(masked):
    def step(net, x):
        scores = net.node("MatMul", x, net.node("Transpose", x, perm=[0, 2, 1]))
        mask = net.node("Identity", np.float32(np.where(np.tri(6), 0, masked)), name="mask")
        return net.node("MatMul", net.node("Softmax", net.node("Add", scores, mask)), x)

    return chain(step, shape=(1, 6, 8))


def detector(net, x):
    boxes = net.node("Mul", net.node("Sigmoid", conv()(net, x)), np.float32(640))
    return net.node("Concat", boxes, net.node("Sigmoid", conv()(net, x), name="scores"), axis=1)


def flatten_by_shape(net, x):
    batch = net.node("Unsqueeze", net.node("Gather", net.node("Shape", x), np.int64(0)), [0])
    return net.node("Reshape", x, net.node("Concat", batch, [-1], axis=0))


def focus(net, x):
    corners = ([0, 0], [1, 0], [0, 1], [1, 1])
    return net.node("Concat", *(net.node("Slice", x, at, [2**63 - 1] * 2, [2, 3], [2, 2]) for at in corners), axis=1)


def gelu_by_erf(net, x):
    share = net.node("Add", net.node("Erf", net.node("Div", x, np.float32(2**0.5))), np.float32(1))
    return net.node("Mul", net.node("Mul", x, share), np.float32(0.5))


def before_and_after_relu(net, x):
    twice = net.node("Add", x, x)
    return twice, net.qdq(net.node("Relu", twice), 0.03, 0)


def requantised_concat(net, x):
    return net.node("Concat", x, net.qdq(net.qdq(net.node("Sigmoid", x), 1 / 256, 0), 0.03, 0, np.int8), axis=1)


def shared_bias(net, x):
    bias = net.node("Identity", net.weights(3), name="b")
    return net.node(
        "Conv", net.node("Conv", x, net.weights(3, 3, 3, 3), bias, name="b0"), net.weights(3, 3, 3, 3), bias
    )


def split(net, x):
    net.nodes.append(helper.make_node("Split", [x, net.constant([1, 2])], ["kept", "changed"], axis=1))
    return net.node("Concat", "kept", conv(2, **SAME)(net, "changed"), axis=1)


def transposed_weights(net, x):
    return net.node("MatMul", x, net.node("Transpose", net.qdq(net.weights(4, 6), 0.008, 0, np.int8)))


def dense_with_int32_bias(net, x):
    return net.node("Add", net.node("MatMul", x, stored(net, (6, 4))), stored(net, [4], np.int32, 0.03 * 0.003))


def with_old_ir(model):
    model.ir_version = 3
    model.graph.input.extend(
        helper.make_tensor_value_info(c.name, c.data_type, c.dims) for c in model.graph.initializer
    )
    return model


def without_output_shape(model):
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def classifier(opset=13):
    pool, dense = op("MaxPool", kernel_shape=[2, 2], strides=[2, 2]), weighted("Gemm", (5, 36), (5,), transB=1)
    return chain(conv(**SAME), "Relu", pool, conv(1, group=4, **SAME), "Flatten", dense, opset=opset)


def statistics(net, x):
    return net.node("BatchNormalization", x, *np.float32(net.random.uniform(0.5, 1.5, (4, 4))))


SHUFFLE = op("Reshape", [1, 2, 4, 4, 4]), op("Transpose", perm=[0, 2, 1, 3, 4]), op("Reshape", [1, 8, 4, 4])
TINY = np.full((2, 3, 3, 3), 1e-9, np.float32), np.float32([5, -4.5])
FLOAT = {
    "attention_mask_inf": attention(-np.inf),
    "attention_mask_lowest": attention(np.finfo(np.float32).min),
    "concat_one_input": chain(conv(), op("Concat", axis=1), conv(4)),
    "contrib_gelu_then_flatten": chain(
        conv(), op("Gelu", domain="com.microsoft"), "Flatten", weighted("Gemm", (64, 3))
    ),
    "conv_batchnorm": chain(conv(), statistics, "Relu"),
    "conv_chain_20_sim": chain(*[conv(6, 6, **SAME), "Relu"] * 20, shape=(1, 6, 16, 16)),
    "detector_concat_scores": chain(detector, op("Reshape", [1, 8, 16])),
    "flatten_shape_gather": chain(conv(), "Relu", flatten_by_shape, weighted("Gemm", (5, 64), (5,), transB=1)),
    "focus_concat_only": chain(focus, shape=(1, 3, 8, 8)),
    "gelu_erf_div": chain(gelu_by_erf),
    "gemm_bias_row": chain(weighted("Gemm", (16, 10), (1, 10)), shape=(1, 16)),
    "grouped_conv": chain(conv(4, 8, group=2), shape=(1, 8, 6, 6)),
    "hardswish": chain(conv(), "HardSwish", opset=14),
    "long_fused_name": chain(conv(name="model/conv/Relu;" * 20), "Sigmoid"),
    "matmul_5d": chain(lambda net, x: net.node("MatMul", x, net.input("z", (1, 2, 2, 8, 4))), shape=(1, 2, 2, 4, 8)),
    "maxpool_ceil_mode": chain(op("MaxPool", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)),
    "opset9_ir3": with_old_ir(classifier(opset=9)),
    "output_without_shape": without_output_shape(chain(conv(), "Relu")),
    "pad_before_conv": chain(op("Pad", [0] * 6 + [1, 1]), conv(strides=[2, 2])),
    "resize_nearest": chain(
        op("Resize", "", np.float32([1, 1, 2, 2]), coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    ),
    "scalar_output": chain(weighted("Gemm", (1, 8), (1,), transB=1), "Sigmoid", "Squeeze", shape=(1, 8)),
    "shared_bias_name_clash": chain(shared_bias),
    "shuffle_then_slice": chain(*SHUFFLE, op("Slice", [0], [4], [1]), shape=(1, 8, 4, 4)),
    "softmax_opset11_nc11": chain(op("Softmax", axis=1), shape=(1, 10, 1, 1), opset=11),
    "split_channels": chain(split),
    "symbolic_height_width": chain(conv(), shape=("batch", 3, "height", "width")),
    "tiny_weights_big_bias": chain(op("Conv", *TINY)),
    "uint8_image_cast": chain(op("Cast", to=TensorProto.FLOAT), op("Mul", np.float32(1 / 255)), conv(), dtype="uint8"),
    "wide_conv1d": chain(weighted("Conv", (2, 1, 9), (2,), strides=[4]), shape=(1, 1, 80000)),
    # Forms that ONNX's own test cases lack.
    "cube_of_negatives": chain(op("Pow", np.float32(3))),
    "inverse_square": chain("HardSigmoid", op("Pow", np.int64(-2))),
    "ceil_mode_valid": chain(op("MaxPool", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, auto_pad="VALID")),
    "concat_empty_part": chain(op("Concat", np.zeros((1, 0, 6, 6), np.float32), axis=1), "Tanh"),
    "resize_1d": chain(op("Resize", "", np.float32([1, 1, 2]), mode="linear"), shape=(1, 3, 7)),
    "conv_transpose_same": chain(weighted("ConvTranspose", (3, 2, 3, 4), strides=[2, 2], auto_pad="SAME_LOWER")),
}
QUANTISED = {
    "bias_scale_rounded": chain(qdq(), stored_conv(0.03 * 0.003 * 1.00002), qdq()),
    "int8_data_uint8_weights": chain(qdq(), stored_conv(dtype=np.uint8, zero_point=128), qdq()),
    "output_before_relu": chain(qdq(128, np.uint8), before_and_after_relu),
    "qat_transpose_after_weight_dq": chain(qdq(), transposed_weights, qdq(), shape=(1, 3, 6)),
    "qdq_last_output_float": chain(qdq(), stored_conv()),
    "requantise_before_concat": chain(qdq(), requantised_concat, qdq()),
    "tf2onnx_transpose_between_q_dq": chain(
        *between_q_and_dq(op("Transpose", perm=[0, 3, 1, 2]), np.int8(0)), stored_conv(), qdq(), shape=(1, 6, 6, 3)
    ),
    "tflite_matmul_add_int32_bias": chain(qdq(), dense_with_int32_bias, qdq(), shape=(1, 6)),
    "torch_cast_between_q_dq": chain(
        *between_q_and_dq(op("Cast", to=TensorProto.UINT8), np.uint8(128)), stored_conv(), qdq(128, np.uint8)
    ),
    "zero_scale_channel": chain(qdq(), stored_conv(scale=[0.003, 0, 0.002, 0.004], axis=0), qdq()),
}
# Float models, and the options with which ONNX Runtime quantises them.
BY_ONNX_RUNTIME = {
    "ort_contrib_qdq": (classifier(), {"extra_options": {"UseQDQContribOps": True}}),
    "ort_float_bias": (classifier(), {"extra_options": {"QuantizeBias": False}}),
    "ort_leading_transpose": (chain(op("Transpose", perm=[0, 3, 1, 2]), conv(), shape=(1, 6, 6, 3)), {}),
    "ort_matmul_add_per_channel": (
        chain(weighted("MatMul", (16, 5)), weighted("Add", (5,)), shape=(1, 16)),
        {"per_channel": True},
    ),
    "ort_qoperator": (
        classifier(),
        {"quant_format": quantization.QuantFormat.QOperator, "activation_type": UINT8, "weight_type": UINT8},
    ),
    "ort_u8_u8_per_channel": (classifier(), {"per_channel": True, "activation_type": UINT8, "weight_type": UINT8}),
    "per_channel_conv_no_bias": (chain(weighted("Conv", (4, 3, 3, 3))), {"per_channel": True}),
}
MODELS = [*FLOAT, *QUANTISED, *BY_ONNX_RUNTIME]
# The largest error in codes, against the float model and against one that was quantised already.
CALIBRATED_CODES, QUANTISED_CODES, DEEP_CODES = 5, 1.01, 12


class Samples(quantization.CalibrationDataReader):
    def __init__(self, arrays):
        self.samples = ({"x": x} for x in arrays["x"])

    def get_next(self):
        return next(self.samples, None)


def samples_for(model):
    random, constants, samples = np.random.default_rng(1), {each.name for each in model.graph.initializer}, {}
    for each in (each for each in model.graph.input if each.name not in constants):
        shape = [8, 1, *(size.dim_value or 7 for size in each.type.tensor_type.shape.dim[1:])]
        is_bytes = each.type.tensor_type.elem_type == TensorProto.UINT8
        samples[each.name] = (
            random.integers(0, 256, shape, np.uint8) if is_bytes else np.float32(random.uniform(-1, 1, shape))
        )
    return samples


def write(name, folder):
    """Returns the model's file, that of its samples if it needs any, one input, and ONNX Runtime's outputs."""
    path, data = folder / f"{name}.onnx", folder / f"{name}.npz"
    model, options = BY_ONNX_RUNTIME.get(name) or ((FLOAT | QUANTISED)[name], None)
    onnx.save(model, path)
    np.savez(data, **(samples := samples_for(model)))
    if options is not None:
        with warnings.catch_warnings(action="ignore"):
            quantization.quantize_static(path, path, Samples(samples), **options)
    inputs = {name: each[0] for name, each in samples.items()}
    expected = dict(zip((each.name for each in model.graph.output), run(onnx.load(path), inputs), strict=True))
    return path, data if name in FLOAT else None, inputs, expected


def largest_error(graph, compute, inputs, expected):
    ends = [(x, inputs[x.name].reshape(x.shape)) for x in graph.select(graph.inputs)]
    found = compute({x.name: x.quantise(values) if values.dtype.kind == "f" else values for x, values in ends})
    assert list(graph.outputs) == list(expected)
    return max(
        np.abs(y.dequantise(found[y.name]) - expected[y.name].reshape(y.shape)).max() / y.scales[0]
        for y in graph.select(graph.outputs)
    )


def bound_for(name):
    return DEEP_CODES if name == "conv_chain_20_sim" else CALIBRATED_CODES if name in FLOAT else QUANTISED_CODES


def check_import(name, path, calibrate, inputs, expected):
    finding = {"detector_concat_scores": ("lost-output",), "qdq_last_output_float": ("guessed-range",)}.get(name, ())
    graph = import_model(path, "m", calibrate=calibrate, method="minmax", accept=finding).graph
    assert largest_error(graph, Oracle(graph), inputs, expected) <= bound_for(name)
    assert graph.source.accepted == finding


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_imported_and_agrees_with_onnx_runtime(name, tmp_path):
    check_import(name, *write(name, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "focus_concat_only",
        "shuffle_then_slice",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("ort_matmul_add_per_channel", "per_channel_conv_no_bias")
        ),
    ],
)
def test_a_model_that_the_vendor_would_compile_wrongly_is_sealed_and_agrees(name, project):
    path, calibrate, inputs, expected = write(name, project.root)
    project.scons(f"model={path}", *[f"calibrate={calibrate}", "method=minmax"] * bool(calibrate))
    with runtime.open(project.bundle(name), "strict", project=Project(project.root)) as session:
        assert largest_error(session.graph, session.run, inputs, expected) <= bound_for(name)


def test_an_infinity_that_is_no_mask_is_named(tmp_path):
    net = Net()
    y = net.node("Relu", net.node("Add", net.input("x", (1, 2)), np.float32([0, -np.inf])))
    onnx.save(net.model(net.node("Add", y, net.node("Mul", "x", np.float32([1, np.inf])))), path := tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.float32([[1, 2], [2, 1]]))
    with pytest.raises(RefusedError, match=r"reaches infinity.*because of the constant"):
        import_model(path, "m", calibrate=tmp_path / "x.npy", method="minmax")


def test_a_convolution_that_is_too_wide_for_the_chip_is_refused_by_its_size(project):
    path, calibrate, *_ = write("wide_conv1d", project.root)
    assert "here are 80,000" in project.scons(f"model={path}", f"calibrate={calibrate}", status=None).output
    assert not project.bundle("wide_conv1d").exists()


if corpus := os.environ.get("NPUSEAL_CASE_CORPUS"):

    @pytest.mark.parametrize("name", sorted(each.parent.name for each in Path(corpus).glob("*/model.onnx")))
    def test_a_stored_model_with_the_same_trait_gives_its_stored_result(name):
        folder = Path(corpus, name)
        inputs, expected = (dict(np.load(folder / f"{each}.npz")) for each in ("input", "expected"))
        check_import(name, folder / "model.onnx", next(folder.glob("calibrate.npz"), None), inputs, expected)
