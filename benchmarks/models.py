"""./run python benchmarks/models.py MODELS DATA [NAME...]: seal public models, and compare them on fresh frames.

MODELS holds the models' files, and DATA the unpacked Debian packages python3-skimage and pocketsphinx-testdata.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from measure import new_project, once
from model_inputs import MODELS, Recipe

from npuseal import Array, Project, runtime

FRAMES, FEWEST_FRAMES, SIMULATED_SECONDS = 32, 1, 5
COLUMNS = (
    *("Model", "Build, s", "NN / TP / shader layers", "Frames", "Bytes that differ from the chip's reference"),
    *("Against the original, dB", "Simulator, ms", "Reference, ms"),
)


def litert(path: Path, frames: Array, recipe: Recipe) -> Array:
    """Real numbers in and out, a row for each frame. It keeps the model's state by itself."""
    # Only XNNPACK, the default, has MediaPipe's own operator. On codes, it rounds otherwise than LiteRT's kernels.
    kernels = OpResolverType.AUTO if recipe.calibrated else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    (x,), rows = interpreter.get_input_details(), []
    for frame in frames:
        scale, zero_point = x["quantization"]
        interpreter.set_tensor(x["index"], (np.rint(frame / scale) + zero_point if scale else frame).astype(x["dtype"]))
        interpreter.invoke()
        ends = [(interpreter.get_tensor(y["index"]), *y["quantization"]) for y in interpreter.get_output_details()]
        rows.append(np.hstack([(np.float64(codes).ravel() - zero) * (scale or 1) for codes, scale, zero in ends]))
    return np.stack(rows)


def onnx_runtime(path: Path, frames: Array, recipe: Recipe) -> Array:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import; without it, ONNX Runtime tries the network
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session, rows = onnxruntime.InferenceSession(path, options), []
    shapes = {x.name: [size if isinstance(size, int) else 1 for size in x.shape] for x in session.get_inputs()}
    feeds = {x: np.zeros(shapes[x], np.float32) for x in recipe.state} | recipe.unread
    for frame in np.float32(frames):
        results = session.run(None, feeds | {recipe.calibrated: frame})
        outputs = dict(zip((y.name for y in session.get_outputs()), results, strict=True))
        feeds |= {x: outputs.pop(y) for x, y in recipe.state.items()}
        rows.append(np.hstack([each.ravel() for each in outputs.values()]))
    return np.stack(rows)


def timed(session: runtime.Session, frames: Array) -> tuple[list[dict[str, Array]], float]:
    """The outputs of as many frames as there is time for, and the milliseconds that each took."""
    results, start = [], time.perf_counter()
    for frame in frames:
        results.append(session.run({session.graph.inputs[0]: frame}))
        if len(results) >= FEWEST_FRAMES and time.perf_counter() - start > SIMULATED_SECONDS:
            break
    return results, 1000 * (time.perf_counter() - start) / len(results)


def row(project: Project, path: Path, data: Path, target: str, options: list[str]) -> list[str]:
    recipe = MODELS[path.name]
    command = ["scons", f"model={path}", f"target={target}", *options, *recipe.arguments(data, project.root)]
    seconds, bundle = once(command, project.root).seconds, project.root / f"dist/{path.stem}-{target}.tar"
    sealed = project.verified(bundle).bundle
    graph, engines = sealed.graph, Counter(layer.engine for layer in sealed.profile.layers)
    x, reals = graph.by_name[graph.inputs[0]], recipe.source(data, FRAMES, 1)
    with runtime.open(bundle, "strict", project=project) as session:
        found, simulator = timed(session, codes := x.quantise(reals))
    with runtime.open(bundle, project=project) as session:
        modelled, reference = timed(session, codes[: len(found)])
    differing = sum(np.count_nonzero(a[y] != b[y]) for a, b in zip(found, modelled, strict=True) for y in a)
    # A quantised model gets the same codes, and a float one the real numbers that they were rounded from.
    frames = (reals if recipe.calibrated else x.dequantise(codes))[: len(found)]
    expected = (litert if path.suffix == ".tflite" else onnx_runtime)(path, frames, recipe)
    results = [np.hstack([graph.by_name[y].dequantise(each).ravel() for y, each in frame.items()]) for frame in found]
    noise = np.mean((results - expected) ** 2)
    return [
        *(", ".join(f"`{each}`" for each in (path.stem, *options)), f"{seconds:.0f}"),
        *(f"{engines['nn']} / {engines['tp']} / {engines['shader']}", f"{len(found)}"),
        *(f"{differing:,} of {expected.size:,}", f"{10 * np.log10(expected.var() / noise):.0f}" if noise else "equal"),
        *(f"{simulator:,.0f}", f"{reference:,.1f}"),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--target", default="imx8mp")
    parser.add_argument("--option", action="append", default=[], help="for scons, such as per_channel=nn")
    parser.add_argument("--keep", type=Path, help="a project to build in, and keep")
    given = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with tempfile.TemporaryDirectory() as scratch:
        here = Project(given.keep or new_project(Path(scratch)))
        for model in (given.models.absolute() / name for name in MODELS):
            if model.stem in given.names or (not given.names and MODELS[model.name].seals):
                print(f"| {' | '.join(row(here, model, given.data, given.target, given.option))} |", flush=True)
