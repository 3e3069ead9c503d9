"""The names that a graph's programs have, in a build, a bundle and an image."""


def library_name(graph: str) -> str:
    return f"npuseal_{graph.replace('-', '_')}"


def header_of(graph: str) -> str:
    return f"include/{library_name(graph)}.h"


def binaries_of(graph: str) -> dict[str, str]:
    """By the name of their policy."""
    return {"compile": "bin/compile", "run": "bin/run", "library": f"lib/lib{library_name(graph)}.so"}
