"""./run python benchmarks/policy.py: how long `npuseal policy` takes, Python's start included."""

import tempfile
from pathlib import Path

from measure import median, new_project, once, report

from npuseal.tools import Tool, require


def main(folder: Path) -> None:
    project = new_project(folder)
    once(["scons", "graph=erf_mask"], project)
    vendor = require(Tool.TIM_VX_SDK) / "lib/libtim-vx.so"
    for binary, limit in (("build/sim/erf_mask/bin/compile", 0.5), ("build/sim/erf_mask/bin/run", 0.5), (vendor, 3)):
        cost = median(lambda _, binary=binary: once(["npuseal", "policy", binary], project, statuses=(0, 1)))
        report(f"policy on {Path(binary).name}", f"{cost.seconds:.2f} s", f"under {limit} s", met=cost.seconds < limit)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
