"""./run python benchmarks/build.py [--peer PYTHON] [--models DIR] [PART...]: each figure beside its yardstick."""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from measure import Cost, median, medians, new_project, once, report

PEER = Path(__file__).resolve().with_name("peer.py")
LARGE = """
inputs:
  x: {dtype: uint8, shape: [1, 4096], scale: 0.03125, zero_point: 128}
constants:
{% for i in range(5) %}
  w{{ i }}: {file: w{{ i }}.npy, scale: 0.0002, zero_point: 128}
{% endfor %}
nodes:
{% for i in range(5) %}
  - {op: Gemm, inputs: [x, w{{ i }}], attributes: {transB: 1},
     outputs: {y{{ i }}: {dtype: uint8, scale: 0.1, zero_point: 128}}}
{% endfor %}
outputs: [y0, y1, y2, y3, y4]
tolerance: 1
"""
CHAIN = """
inputs:
  t0: {dtype: uint8, shape: [16], scale: 0.05, zero_point: 128}
nodes:
{% for i in range(param("nodes", 1)) %}
  - {op: Neg, inputs: [t{{ i }}], outputs: {t{{ i + 1 }}: {dtype: uint8, scale: 0.05, zero_point: 128}}}
{% endfor %}
outputs: [t{{ param("nodes", 1) }}]
"""
# For an SConstruct: note when the vendor's code runs.
TIMING = """
import atexit, pathlib, time
from npuseal.devices.virtual import VirtualDevice

def timed(*arguments, execute=VirtualDevice.execute):
    start, outcome = time.monotonic(), execute(*arguments)
    spans.append([start, time.monotonic()])
    return outcome

spans, VirtualDevice.execute = [], timed
atexit.register(lambda: pathlib.Path("spans.json").write_text(str(spans)))
"""


def against_peer(work: str, ours: Callable[[int], Cost], peer: Path | None, goal: float, *model: Path) -> None:
    def export(_: int) -> Cost:
        with tempfile.TemporaryDirectory() as folder:
            return once(["timeout", "600", peer.absolute(), PEER, *model], Path(folder))

    costs = medians([ours, export] if peer else [ours], 3)
    figure = "; the peer takes ".join(f"{each.seconds:.2f} s and {each.mib:.0f} MiB" for each in costs)
    if peer is None:
        print(f"        {work}: {figure} (--peer compares it)")
        return
    speed, memory = costs[1].seconds / costs[0].seconds, costs[1].mib / costs[0].mib
    report(work, f"{figure}, {speed:.1f} and {memory:.0f} times that", f"{goal} times faster", met=speed >= goal)


def change(project: Path, peer: Path | None) -> None:
    def build(run: int) -> Cost:
        return once(["scons", "graph=erf_mask", f"param.bins={300 + run}"], project)

    against_peer("Erf with a changed parameter", build, peer, 10)


def real_model(project: Path, peer: Path | None, path: Path, goal: float) -> None:
    def build(_: int) -> Cost:
        shutil.rmtree(project / "build", ignore_errors=True)
        return once(["scons", f"model={path.absolute()}", "target=imx8mp"], project)

    against_peer(path.name, build, peer, goal, path.absolute())


def nodes(project: Path) -> None:
    (folder := project / "graphs/chain").mkdir()
    (folder / "graph.yaml.j2").write_text(CHAIN)
    (project / "SConstruct").write_text(TIMING + (project / "SConstruct").read_text())

    def seconds(count: int) -> tuple[float, float]:
        """Ours, and the vendor's."""
        shutil.rmtree(project / "build", ignore_errors=True)
        whole = once(["scons", "-j1", "graph=chain", f"param.nodes={count}"], project).seconds
        vendor, reached = 0.0, 0.0
        for start, end in sorted(json.loads((project / "spans.json").read_text())):  # some overlap
            vendor, reached = vendor + max(0, end - max(start, reached)), max(reached, end)
        return whole - vendor, vendor

    _, (few, few_vendor), (many, many_vendor) = seconds(3), seconds(300), seconds(3000)
    figure = f"{many:.1f} s, {many / few:.1f} times the {few:.1f} s of 300"
    figure += f"; the vendor's code adds {many_vendor:.1f} s and {few_vendor:.1f} s"
    report("3,000 nodes", figure, "at most 11 times", met=many <= 11 * few)


def stream(project: Path) -> None:
    once(["scons", "graph=erf_mask"], project)
    for frames in (10_000, 100_000):
        np.save(project / "x.npy", np.random.default_rng(0).integers(0, 256, (frames, 481), np.uint8))
        cost = once(["npuseal", "run", "dist/erf_mask-sim.tar", "stream", "--input=x.npy", "--output=y.npy"], project)
        figure = f"{cost.mib:.0f} MiB, in {cost.seconds:.0f} s"
        report(f"a stream of {frames:,} frames", figure, "under 200 MiB", met=cost.mib < 200)


def nothing(project: Path) -> None:
    (empty := project / "empty").mkdir()
    (empty / "SConstruct").touch()
    ours = median(lambda _: once(["scons", "graph=erf_mask"], project), 11).seconds
    base = median(lambda _: once(["scons"], empty), 11).seconds
    figure = f"{ours:.2f} s, {ours / base:.2f} times an empty SConstruct"
    report("nothing changed", figure, "at most 2 times", met=ours <= 2 * base)


def scale(project: Path) -> None:
    text = (project / "graphs/erf_mask/graph.yaml.j2").read_text()
    for number in range(100):
        (folder := project / f"graphs/g{number}").mkdir()
        (folder / "graph.yaml.j2").write_text(text.replace('"bins", 481', f'"bins", {100 + number}'))

    def seconds(count: int, jobs: int) -> float:
        shutil.rmtree(project / "build", ignore_errors=True)
        return once(["scons", f"-j{jobs}", "graph=" + ",".join(f"g{n}" for n in range(count))], project).seconds

    _, ten, hundred, parallel = seconds(1, 1), seconds(10, 1), seconds(100, 1), seconds(100, 2)
    figure = f"{hundred:.1f} s, {hundred / ten:.1f} times the {ten:.1f} s of 10"
    report("100 graphs", figure, "at most 11 times", met=hundred <= 11 * ten)
    figure = f"{parallel:.1f} s, {hundred / parallel:.2f} times faster than -j1"
    report("100 graphs with -j2", figure, "at least 1.6 times", met=hundred >= 1.6 * parallel)


def verify(project: Path) -> None:
    (folder := project / "graphs/large").mkdir()
    (folder / "graph.yaml.j2").write_text(LARGE)
    for index in range(5):  # a bundle holds the weights four times: in the graph, the plan, bin/compile and the NBG
        np.save(folder / f"w{index}.npy", np.random.default_rng(index).integers(0, 256, (3264, 4096), np.uint8))
    once(["scons", "graph=large"], project)
    bundle = project / "dist/large-sim.tar"
    mib = bundle.stat().st_size / 2**20
    ours, base = (median(lambda _, c=c: once([*c, bundle], project)) for c in (["npuseal", "verify"], ["sha256sum"]))
    time, memory = ours.seconds / base.seconds, ours.mib / mib
    figure = f"{ours.seconds:.2f} s, {time:.2f} times sha256sum; {ours.mib:.0f} MiB, {memory:.2f} times its size"
    report(f"verify of {mib:.0f} MiB", figure, "3 and 1.5 times", met=time <= 3 and memory < 1.5)


if __name__ == "__main__":
    parts = {
        "change": lambda project: change(project, given.peer),
        "mnv1": lambda project: real_model(project, given.peer, given.models / "mnv1_025_128.tflite", 3),
        "mnv2": lambda project: real_model(project, given.peer, given.models / "mnv2_ptq.tflite", 0.5),
        "yolo": lambda project: real_model(project, given.peer, given.models / "yolov8n.tflite", 0.5),
        "nodes": nodes,
        "stream": stream,
        "nothing": nothing,
        "scale": scale,
        "verify": verify,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a Python 3.10 with acuitylite 6.33.0 and lmdb; it runs unsandboxed")
    parser.add_argument("--models", type=Path, default=Path(), help="a folder with the public models")
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(parts), help=", ".join(parts))
    given = parser.parse_args()
    for part in given.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](new_project(Path(scratch)))
