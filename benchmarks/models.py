"""./run python benchmarks/models.py FOLDER [NAME...]: seal public models, and compare them on fresh frames.

FOLDER holds the models' files. Each row is one build, with 20 frames that are not among its vectors.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from measure import new_project, once
from scipy.ndimage import gaussian_filter

from npuseal import Array, Graph, Project, runtime

FRAMES = 20
MODELS = ("ad01", "micro_speech", "kws_dscnn", "resnet8", "mnv1_025_128")
COLUMNS = (
    *("Model", "Target", "Build, s", "NN / TP / shader layers", "Estimated cycles", "Bytes that differ"),
    *("From LiteRT, largest / mean codes", "Simulator, ms", "Reference, ms"),
)


def fresh_frames(graph: Graph) -> dict[str, Array]:
    """Smooth noise, from quiet to loud, around the middle of each input's range or around zero if that is inside it."""
    random, frames = np.random.default_rng(1), {}
    for x in graph.select(graph.inputs):
        noise = gaussian_filter(random.normal(size=(FRAMES, *x.shape)), [0, *(2 * (size > 3) for size in x.shape)])
        spread = np.geomspace(4, 60, FRAMES).reshape(-1, *(1,) * len(x.shape)) * x.scales[0]
        frames[x.name] = x.quantise(noise / noise.std() * spread + (0 if x.span[0] < 0 else x.span.mean()))
    return frames


def litert(path: Path, frames: dict[str, Array]) -> Array:
    interpreter, results = Interpreter(str(path)), []
    interpreter.allocate_tensors()
    for index in range(FRAMES):
        for each in interpreter.get_input_details():
            interpreter.set_tensor(each["index"], frames[each["name"]][index])
        interpreter.invoke()
        results.append(
            np.hstack([interpreter.get_tensor(y["index"]).ravel() for y in interpreter.get_output_details()])
        )
    return np.stack(results)


def timed(project: Project, bundle: Path, mode: runtime.Mode) -> tuple[Array, float]:
    """The outputs, a row for each frame, and the milliseconds that a frame took."""
    with runtime.open(bundle, mode, project=project) as session:
        frames, start = fresh_frames(session.graph), time.perf_counter()
        outputs = session.run_batch(frames)
        elapsed = time.perf_counter() - start
    return np.hstack([each.reshape(FRAMES, -1) for each in outputs.values()]).astype(int), 1000 * elapsed / FRAMES


def row(project: Project, path: Path, target: str, options: list[str]) -> list[str]:
    seconds = once(["scons", f"model={path}", f"target={target}", *options], project.root).seconds
    bundle = project.root / f"dist/{path.stem}-{target}.tar"
    sealed = project.verified(bundle).bundle
    engines = Counter(layer.engine for layer in sealed.profile.layers)
    (found, simulator), (expected, reference) = (timed(project, bundle, mode) for mode in ("strict", "cpu"))
    apart = np.abs(found - litert(path, fresh_frames(sealed.graph)))
    return [
        *(", ".join(f"`{each}`" for each in (path.stem, *options)), f"`{target}`", f"{seconds:.0f}"),
        *(f"{engines['nn']} / {engines['tp']} / {engines['shader']}", f"{sealed.profile.cycles:,}"),
        *(f"{np.count_nonzero(found != expected)} of {found.size:,}", f"{apart.max()} / {apart.mean():.2f}"),
        *(f"{simulator:.0f}", f"{reference:.1f}"),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", default=MODELS)
    parser.add_argument("--target", default="imx8mp,stm32mp25")
    parser.add_argument("--option", action="append", default=[], help="for scons, such as per_channel=nn")
    given = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with tempfile.TemporaryDirectory() as scratch:
        here = Project(new_project(Path(scratch)))
        for name in given.names:
            for board in given.target.split(","):
                cells = row(here, given.folder.absolute() / f"{name}.tflite", board, given.option)
                print(f"| {' | '.join(cells)} |", flush=True)
