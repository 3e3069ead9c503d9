"""./run python benchmarks/accuracy.py MODELS PICTURES KEYWORDS [NAME...]: top-1 accuracy beside other quantisers'.

MODELS holds the files below. PICTURES has one picture for each of ImageNet's classes, whose names sort as the classes
do. KEYWORDS is `datasets/kws01` of EEMBC's EnergyRunner. Every tenth sample calibrates, and the others are scored.
"""

import argparse
import csv
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from npuseal import Array, Project, import_model
from npuseal.backend.chip.reference import Reference
from npuseal.conformance.fidelity import outputs_of
from npuseal.conformance.original import Original
from npuseal.conformance.probes import Prober
from npuseal.data.pictures import PictureInput
from npuseal.execution.settings import Settings
from npuseal.frontends.models import read_model
from npuseal.frontends.onnx.part import take_part
from npuseal.frontends.onnx.running import session_options
from npuseal.graph.model import Tensor
from npuseal.preprocess import PRESETS, Preprocess

IMAGENET = Preprocess.model_validate(PRESETS["imagenet"])
MODELS = {  # how each takes a picture
    "mobilenetv2.onnx": IMAGENET,
    "mobilenetv3.onnx": IMAGENET,
    "resnet18.onnx": IMAGENET,
    "mnv2_ptq.tflite": Preprocess.model_validate(PRESETS["imagenet"] | PRESETS["signed"]),
    "kws_dscnn.tflite": None,
}
COLUMNS = (
    *("Model", "Its own runtime", "ONNX Runtime, per-channel", "AIMET, per-tensor", "npuseal", "Same class", "dB"),
    *("Nodes in 16 bits", "Cycles against 8 bits", "Convolutions on the shader", "Import, s", "Peak so far, MiB"),
)


def labelled(x: Tensor, preprocess: Preprocess | None, arguments: argparse.Namespace) -> tuple[Array, Array]:
    """Real inputs and their classes."""
    if preprocess:
        paths, picture = sorted(arguments.pictures.glob("*.JPEG")), PictureInput(x.shape, preprocess)
        return np.stack([picture.read(path).astype(np.float32) for path in paths]), np.arange(len(paths))
    rows = list(csv.reader((arguments.keywords / "y_labels.csv").read_text().splitlines()))
    codes = np.stack([np.fromfile(arguments.keywords / row[0], np.int8).reshape(x.shape) for row in rows])
    return x.dequantise(codes).astype(np.float32), np.array([int(row[2]) for row in rows])


def by_onnx_runtime(model: Path, name: str, fitted: Array, scored: Array, scratch: Path) -> Array:
    """Its kernels are not fused, as on some processors those saturate."""
    from onnxruntime import InferenceSession, quantization

    frames = ({name: each} for each in fitted)
    reader = SimpleNamespace(get_next=lambda: next(frames, None))
    quantization.quantize_static(model, scratch / "qdq.onnx", reader, per_channel=True)
    session = InferenceSession(scratch / "qdq.onnx", session_options())
    return np.stack([session.run(None, {name: each})[0].ravel() for each in scored])


def by_aimet(python: Path, model: Path, fitted: Array, scored: Array, scratch: Path) -> Array:
    np.save(scratch / "fitted.npy", fitted)
    np.save(scratch / "scored.npy", scored)
    command = [python, Path(__file__).with_name("accuracy_peer.py"), model, scratch]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=3600)
    return np.asarray(np.load(scratch / "scores.npy"))


def row(model: Path, arguments: argparse.Namespace, scratch: Path) -> Iterator[str]:
    translated = take_part((file := read_model(model)).source, "m").graph
    (x,), (y,) = translated.select(translated.inputs), translated.select(translated.outputs)
    inputs, labels = labelled(x, MODELS[model.name], arguments)
    is_fitted = np.arange(len(inputs)) % 10 == 0
    fitted, scored, labels = inputs[is_fitted], inputs[~is_fitted], labels[~is_fitted] + (y.size == 1001)
    frames = [{x.name: each} for each in scored]

    def top1(compute: Callable[[], Array], *, applies: bool = True) -> str:
        return f"{100 * np.mean(compute().argmax(1) == labels):.1f}" if applies else "-"

    theirs = np.stack([each[y.name].ravel() for each in Original(file, translated).stream(frames, [y.name])])
    yield from (model.stem, top1(lambda: theirs))
    yield top1(lambda: by_onnx_runtime(model, x.name, fitted, scored, scratch), applies=x.is_float)
    yield top1(
        lambda: by_aimet(arguments.aimet, model, fitted, scored, scratch), applies=x.is_float and arguments.aimet
    )

    np.save(scratch / "samples.npy", fitted)
    start = time.monotonic()
    graph = import_model(model, "m", calibrate=scratch / "samples.npy", target=arguments.target).graph
    seconds = time.monotonic() - start
    profile, arithmetic = Prober.for_estimates(Project.here(), Settings(), arguments.target, scratch).estimate(graph)
    ours = np.stack([each[y.name].ravel() for each in outputs_of(graph, Reference(graph, arithmetic), frames)])
    yield from (top1(lambda: ours), f"{100 * np.mean(ours.argmax(1) == theirs.argmax(1)):.1f}")
    yield f"{10 * np.log10(theirs.var() / np.square(ours - theirs).mean()):.1f}"
    chosen = next(each for each in graph.source.choices if each.is_chosen)
    yield from (f"{chosen.wide_nodes} of {len(graph.nodes)}", f"{profile.cycles / graph.source.choices[0].cycles:.2f}")
    yield from (str(len(profile.on_shaders(graph))), f"{seconds:.0f}")
    yield f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10:,}"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    for folder in ("models", "pictures", "keywords"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--target", default="imx8mp")
    parser.add_argument("--aimet", type=Path, metavar="PYTHON", help="a Python that has the package aimet-onnx")
    arguments = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            print("|", " | ".join(row(arguments.models / name, arguments, Path(scratch))), "|", flush=True)


if __name__ == "__main__":
    main()
