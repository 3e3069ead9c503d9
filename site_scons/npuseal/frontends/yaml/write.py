"""A graph as the files of its folder, for a user to read and edit."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from npuseal import files
from npuseal.errors import InputError
from npuseal.frontends.yaml.parse import parse_graph
from npuseal.frontends.yaml.render import render
from npuseal.graph.model import Graph, Node, Tensor
from npuseal.graph.ops import operation_of
from npuseal.project import GRAPH_FILE, Project
from npuseal.text import require_name

SOURCE_FILE = "source.json"
# What Jinja would act on, and the marks that `render` counts lines by. They occur only inside quoted names.
TEMPLATE_SYNTAX = re.compile(r"\{(?=[{%#])|[\ue000\ue001]")


def save_graph(graph: Graph, project: Project, vectors: Mapping[str, bytes] | None = None) -> Path:
    """Write a graph as the folder graphs/NAME, for `scons graph=NAME` to build. It appears whole or not at all.

    Args:
        graph: A graph with nodes.
        project: Whose graphs/ folder gets it.
        vectors: The contents of .npz files for its vectors/ folder, by name, such as `Imported.vectors`.

    Returns:
        The new folder.

    Raises:
        InputError: The folder exists or cannot be written, or the graph is over the limits of a graph file.

    """
    require_graph_name(graph.name, "a graph's name")
    contents = graph_folder_files(graph) | {f"vectors/{name}": data for name, data in (vectors or {}).items()}
    write_folder(folder := project.root / "graphs" / graph.name, contents)
    return folder


def graph_folder_files(graph: Graph) -> dict[str, bytes]:
    contents, constants = {}, {}
    for number, tensor in enumerate(graph.constants):
        file = f"{number:03}-{re.sub(r'[^A-Za-z0-9_.]+', '_', tensor.name)[:60]}.npy"
        np.save(stream := io.BytesIO(), tensor.codes)
        contents[file], constants[_quoted(tensor.name)] = stream.getvalue(), {"file": file, **_tensor(tensor)}
    if graph.source:
        contents[SOURCE_FILE] = graph.source.model_dump_json(indent=2).encode() + b"\n"
    definition = {
        "inputs": {_quoted(each.name): _tensor(each) for each in graph.select(graph.inputs)},
        **({"constants": constants} if constants else {}),
        "nodes": [_node(graph, node) for node in graph.nodes],
        "outputs": list(map(_quoted, graph.outputs)),
        **({"state": {_quoted(x): _quoted(y) for x, y in graph.state}} if graph.state else {}),
        "tolerance": graph.tolerance,
        **({"per_channel": graph.per_channel} if graph.per_channel != "shader" else {}),
        **({"source": SOURCE_FILE} if graph.source else {}),
        **({"warnings": list(map(_quoted, graph.warnings))} if graph.warnings else {}),
        **({"pins": {name: _quoted(digest) for name, digest in graph.pins.items()}} if graph.pins else {}),
    }
    yaml = YAML()
    yaml.default_flow_style, yaml.width = None, 1 << 30  # a folded line could part an escape from its string
    yaml.indent(sequence=4, offset=2)
    yaml.dump(definition, text := io.StringIO())
    escaped = TEMPLATE_SYNTAX.sub(lambda found: f"\\u{ord(found[0]):04x}", text.getvalue())
    contents[GRAPH_FILE] = escaped.encode()
    graph_of(graph.name, contents)  # a graph file has limits of its own
    return contents


def graph_of(name: str, contents: Mapping[str, bytes]) -> Graph:
    """What a build will make of these files."""
    read = contents.__getitem__
    return parse_graph(name, render(read, f"graphs/{name}", GRAPH_FILE, {}), read)


def require_graph_name(name: str, what: str) -> None:
    require_name(name, what)
    if name == "all":
        raise InputError("graph=all means every graph", "Choose another name; nothing was written.")


def write_folder(folder: Path, contents: Mapping[str, bytes]) -> None:
    with files.new_folder(folder) as draft:
        for name, content in contents.items():
            files.write(draft / name, content)


def _quoted(name: str) -> object:
    return DoubleQuotedScalarString(name)


def _tensor(tensor: Tensor) -> dict[str, Any]:
    fields: dict[str, Any] = {"dtype": tensor.dtype, "shape": list(tensor.shape)}
    scales = [float(str(np.float32(scale))) for scale in tensor.scales]  # the fewest digits that give the same float32
    if tensor.position is not None:
        return fields | {"position": tensor.position}
    if tensor.axis is not None:
        return fields | {"axis": tensor.axis, "scale": scales}
    return fields | ({"scale": scales[0], "zero_point": tensor.zero_point} if scales else {})


def _node(graph: Graph, node: Node) -> dict[str, Any]:
    attributes = operation_of(node).model_dump(mode="json", by_alias=True, exclude_defaults=True)
    return {
        "op": node.op,
        **({"name": _quoted(node.name)} if node.name != node.outputs[0] else {}),
        "inputs": list(map(_quoted, node.inputs)),
        **({"attributes": attributes} if attributes else {}),
        "outputs": {_quoted(each.name): _tensor(each) for each in graph.select(node.outputs)},
    }
