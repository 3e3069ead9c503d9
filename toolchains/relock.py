"""./run python toolchains/relock.py NAME...: pin the conda-forge packages of toolchains/locks/NAME.toml."""

import asyncio
import json
import sys
import tomllib
from pathlib import Path

import rattler

# The oldest build machine that npuseal supports.
MACHINE = {"__glibc": "2.28", "__linux": "5.14", "__unix": "0"}


def table(name: str, fields: dict[str, object]) -> list[str]:
    return ["", f"[[{name}]]", *(f"{key} = {json.dumps(value)}" for key, value in fields.items())]


def relock(path: Path) -> None:
    lock = tomllib.loads(path.read_text())
    machine = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in MACHINE.items()
    ]
    records = asyncio.run(rattler.solve(["conda-forge"], lock["specs"], virtual_packages=machine))
    lines = [
        "# Edit `specs`, `leave_out` and any `debian`; toolchains/relock.py writes the rest.",
        f"specs = {json.dumps(lock['specs'])}",
        f"leave_out = {json.dumps(lock['leave_out'])}",
    ]
    for record in sorted(records, key=lambda record: record.file_name):
        if record.name.normalized not in lock["leave_out"]:
            fields = {
                "name": record.name.normalized,
                "version": str(record.version),
                "build": str(record.build),
                "subdir": str(record.subdir),
                "extension": ".conda" if record.file_name.endswith(".conda") else ".tar.bz2",
                "size": record.size,
                "sha256": record.sha256.hex(),
                **({"license": record.license} if record.license else {}),
            }
            lines += table("package", fields)
    lines += [line for each in lock.get("debian", []) for line in table("debian", each)]
    path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        relock(Path(__file__).parent / "locks" / f"{argument}.toml")
