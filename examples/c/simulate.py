"""./run python examples/c/simulate.py IMAGE MODE: cross-compile mask.c, and run it in IMAGE on the virtual device.

IMAGE is a folder from `npuseal image new`, with erf_mask published in it. For a board, use its own compiler.
"""

import sys
from pathlib import Path

from npuseal import ExecutionContext, InputError, Limits, NpusealError, Project, Task

FOLDER = "/opt/npuseal/erf_mask/current"


def main(image: Path, mode: str) -> int:
    if not Path(f"{image}{FOLDER}").is_dir():
        raise InputError(f"{image}: expected an image with erf_mask published in it, found no {FOLDER}")
    context, project = ExecutionContext(), Project.here()
    arguments = [
        *("-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", "mask.c"),
        *(f"-Iimage{FOLDER}/include", f"-Limage{FOLDER}/lib", "-lnpuseal_erf_mask"),
        f"-Wl,-rpath,{FOLDER}/lib,--disable-new-dtags,-rpath-link,image/lib64",
    ]
    inputs = {"mask.c": Path(__file__).resolve().with_name("mask.c"), "image": image.resolve()}
    program = context.simulator_files.cross.build(arguments, inputs, driver="gcc")
    device = context.device(project.target("sim"), image)
    outcome = device.execute(Task({"mask": program}, ["mask", FOLDER, mode], Limits()))
    print((outcome.stdout + outcome.stderr).decode(errors="replace"), end="")
    print(f"The NPU here is {device.description}, not hardware.")
    return int(outcome.status != 0)


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1]), sys.argv[2]) if len(sys.argv) == 3 else __doc__)
    except NpusealError as error:
        sys.exit(str(error))
