"""Take timm's ResNet-18 from float weights to a sealed bundle, and compare the bundle with ONNX Runtime."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from PIL import Image, ImageOps

from npuseal import Array, Graph, Project, runtime

SIDE = 64  # the model was trained at 224, which is twelve times the work for the simulator
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def read_safetensors(path: Path) -> dict[str, Array]:
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = {name: entry for name, entry in json.loads(data[8:start]).items() if entry.get("dtype") == "F32"}
    return {
        name: np.frombuffer(data, "<f4", np.prod(e["shape"]), start + e["data_offsets"][0]).reshape(e["shape"])
        for name, e in entries.items()
    }


def resnet18(weights: dict[str, Array]) -> onnx.ModelProto:
    """The network, with each batch normalisation folded into its convolution."""
    nodes, constants = [], []

    def add(op: str, name: str, *inputs: str | Array, **attributes: object) -> str:
        names = [each if isinstance(each, str) else f"{name}.{index}" for index, each in enumerate(inputs)]
        constants.extend(numpy_helper.from_array(a, n) for a, n in zip(inputs, names, strict=True) if a is not n)
        nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def conv(x: str, name: str, norm: str, stride: int = 1) -> str:
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        filters = weights[f"{name}.weight"] * gain[:, None, None, None]
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        return add("Conv", name, x, filters, bias, strides=[stride] * 2, pads=[filters.shape[-1] // 2] * 4)

    x = add("Relu", "act1", conv("image", "conv1", "bn1", 2))
    x = add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = add("Relu", f"{block}.act1", conv(x, f"{block}.conv1", f"{block}.bn1", 1 + halves))
        y = conv(y, f"{block}.conv2", f"{block}.bn2")
        shortcut = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = add("Relu", f"{block}.act2", add("Add", f"{block}.sum", y, shortcut))
    x = add("Flatten", "features", add("GlobalAveragePool", "pool", x))
    add("Gemm", "logits", x, weights["fc.weight"], weights["fc.bias"], transB=1)
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, SIDE, SIDE])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 1000])
    graph = helper.make_graph(nodes, "resnet18", [image], [logits], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def crops(paths: list[Path], count: int) -> Array:
    """The central square of each picture, then `count - 1` seeded random parts of it."""
    random, samples = np.random.default_rng(0), []
    for path in paths:
        picture = ImageOps.fit(Image.open(path).convert("RGB"), (256, 256))
        for side in (256, *random.integers(96, 256, count - 1)):
            left, top = random.integers(0, 257 - side, 2)
            samples.append(np.float32(picture.crop((left, top, left + side, top + side)).resize((SIDE, SIDE))))
    return ((np.stack(samples) / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2)


def npuseal(folder: Path, *arguments: str) -> None:
    start = time.monotonic()
    if status := subprocess.run([sys.executable, "-m", "npuseal", *arguments], cwd=folder, check=False).returncode:
        sys.exit(status)
    print(f"npuseal {' '.join(arguments)}: {time.monotonic() - start:.0f} s\n", flush=True)


def onnx_runtime(model: Path, images: Array) -> Array:
    options = onnxruntime.SessionOptions()  # unfused, so that each node computes what ONNX specifies
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    return np.stack([session.run(None, {"image": image[None]})[0] for image in images])


def simulate(project: Project, images: Array) -> tuple[Graph, Array, Array]:
    """Returns the graph, and the output codes of the sealed runner and of the oracle."""
    path = project.root / "dist/resnet18-sim.tar"
    with runtime.open(path, "strict", project=project) as npu, runtime.open(path, "cpu", project=project) as oracle:
        frames = npu.graph.by_name["image"].quantise(images[:, None])
        return npu.graph, np.stack([npu(frame) for frame in frames]), np.stack([oracle(frame) for frame in frames])


def report(title: str, found: Array, reference: Array) -> None:
    errors = np.abs(found.astype(int) - reference)
    same = np.count_nonzero(found.argmax(-1) == reference.argmax(-1))
    print(
        f"{title}: same class for {same} of {len(found)}; error at most {errors.max()} codes, mean {errors.mean():.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="model.safetensors of timm/resnet18.a1_in1k")
    parser.add_argument("folder", type=Path, help="a new folder, for the project")
    parser.add_argument("--calibrate", type=Path, nargs="+", required=True, metavar="PICTURE")
    parser.add_argument("--test", type=Path, nargs="+", required=True, metavar="PICTURE")
    parser.add_argument("--tolerance", default="10", metavar="CODES")
    given = parser.parse_args()
    folder, images = given.folder.resolve(), crops(given.test, 4)
    model, samples = resnet18(read_safetensors(given.weights)), crops(given.calibrate, 16)

    npuseal(Path.cwd(), "init", str(folder))
    onnx.save(model, folder / "float.onnx")
    np.savez(folder / "samples.npz", image=samples)
    options = ["--calibrate", "samples.npz", "--save-qdq", "qdq.onnx", "--tolerance", given.tolerance]
    npuseal(folder, "onnx", "import", "float.onnx", "--name", "resnet18", *options)
    npuseal(folder, "build", "graph=resnet18")

    graph, found, oracle = simulate(Project(folder), images)
    quantised, floats = (
        graph.by_name["logits"].quantise(onnx_runtime(folder / name, images)) for name in ("qdq.onnx", "float.onnx")
    )
    report("simulator against ONNX Runtime, quantised", found, quantised)
    report("simulator against ONNX Runtime, float", found, floats)
    report("simulator against the oracle", found, oracle)
    report("oracle against ONNX Runtime, quantised", oracle, quantised)
    report("ONNX Runtime, quantised against float", quantised, floats)


if __name__ == "__main__":
    main()
