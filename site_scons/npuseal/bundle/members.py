"""The names that a bundle's files have, in a build, a bundle and an image, and what each is for."""

from typing import Literal

Role = Literal[
    "nbg", "host-nbg", "graph", "constants", "plan", "arithmetic", "profile", "compiler", "runner", "library",
    "header", "package", "sdk-library", "vectors", "observed", "policy-report", "record",
]  # fmt: skip
ORIGINAL, TWIN = "original.nb", "twin.nb"  # the vendor's NBG before it was repacked; its stand-in on the simulator
FIXED_ROLES: dict[str, Role] = {
    "graph.nb": "nbg",
    ORIGINAL: "host-nbg",
    TWIN: "host-nbg",
    "graph.json": "graph",
    "constants.bin": "constants",
    "plan.json": "plan",
    "plan.bin": "plan",
    "arithmetic.json": "arithmetic",
    "profile.json": "profile",
    "bin/compile": "compiler",
    "bin/run": "runner",
    "vectors/inputs.bin": "vectors",
    "vectors/expected.bin": "vectors",
    "vectors/observed.bin": "observed",
}
FOLDER_ROLES: dict[str, Role] = {
    "lib": "sdk-library",
    "include": "header",
    "pkgconfig": "package",
    "cmake": "package",
    "policy": "policy-report",
}


def library_name(graph: str) -> str:
    return f"npuseal_{graph.replace('-', '_')}"


def header_of(graph: str) -> str:
    return f"include/{library_name(graph)}.h"


def packages_of(graph: str) -> dict[str, str]:
    """What tells each build system how to use the library."""
    name = library_name(graph)
    return {"pkg-config": f"pkgconfig/{name}.pc", "cmake": f"cmake/{name}-config.cmake"}


def binaries_of(graph: str) -> dict[str, str]:
    """By their kind, which also names their sealed policy report."""
    return {"compile": "bin/compile", "run": "bin/run", "library": f"lib/lib{library_name(graph)}.so"}


def role_of(name: str, graph: str) -> Role:
    if name == binaries_of(graph)["library"]:
        return "library"
    return FIXED_ROLES.get(name) or FOLDER_ROLES.get(name.rpartition("/")[0], "record")
