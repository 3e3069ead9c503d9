"""./run python benchmarks/build.py [--peer PYTHON] [PART...]: building and verifying, each beside its yardstick."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from measure import Cost, median, new_project, once, report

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


def change(project: Path, peer: Path | None) -> None:
    ours = median(lambda run: once(["scons", "graph=erf_mask", f"param.bins={300 + run}"], project))
    figure = f"{ours.seconds:.2f} s and {ours.mib:.0f} MiB"
    if peer is None:
        print(f"        a changed parameter: {figure} (--peer compares it)")
        return

    def export(run: int) -> Cost:
        (folder := project / f"peer{run}").mkdir()
        return once(["timeout", "300", peer.absolute(), Path(__file__).resolve().with_name("peer.py")], folder)

    theirs = median(export)
    speed, memory = theirs.seconds / ours.seconds, theirs.mib / ours.mib
    figure += (
        f"; the peer takes {theirs.seconds:.2f} s and {theirs.mib:.0f} MiB, {speed:.1f} and {memory:.0f} times that"
    )
    report("a changed parameter", figure, "4 and 10 times", met=speed >= 4 and memory >= 10)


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
        "nothing": nothing,
        "scale": scale,
        "verify": verify,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a Python 3.10 with acuitylite 6.33.0 and lmdb; it runs unsandboxed")
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(parts), help=", ".join(parts))
    given = parser.parse_args()
    for part in given.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](new_project(Path(scratch)))
