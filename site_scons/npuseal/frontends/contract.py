"""The contract of an NBG made elsewhere, as a graph's folder."""

import os
from pathlib import Path
from typing import get_args

import numpy as np

from npuseal import files
from npuseal import nbg as container
from npuseal.errors import InputError
from npuseal.frontends.yaml.write import graph_of, require_graph_name
from npuseal.graph.model import DType, Tensor
from npuseal.nbg.contract import as_tensor
from npuseal.project import GRAPH_FILE, Project
from npuseal.schema import Bytes, sha256


def write_contract(project: Project, name: str, data: bytes, source: str) -> tuple[Path, list[str]]:
    """Returns the new graph file, and the targets that take this NBG's product and version."""
    path, text = project.root / "graphs" / name / GRAPH_FILE, contract_text(data, source).encode()
    if name in project.graphs() or os.path.lexists(path):
        raise InputError(f"there is already a graph named {name}", "Choose another name; nothing was written.")
    try:
        require_graph_name(name, "its name")
        graph_of(name, {GRAPH_FILE: text})
    except InputError as error:
        raise InputError(f"{source} gives no valid graph named {name!r}: {error.message}", error.hint) from None
    nbg, targets = container.parse(data, source), map(project.target, project.targets())
    fitting = [
        each.name for each in targets if each.chip.customer_id == nbg.product and nbg.version in each.nbg_versions
    ]
    files.write(path, text)
    return path, fitting


def contract_text(data: Bytes, source: str) -> str:
    """A graph file with no nodes. Tensors are named by position, since an NBG's own names can repeat."""
    nbg = container.parse(data, source)
    lines = [f"# The contract of an NBG of version {nbg.version:#010x}, for product {nbg.product:#010x}."]
    for kind, descriptors in (("input", nbg.inputs), ("output", nbg.outputs)):
        lines.append(f"{kind}s:")
        for index, descriptor in enumerate(descriptors):
            if descriptor.dtype not in get_args(DType) or descriptor.object_type != 0:
                expected = f"expected a tensor of {', '.join(get_args(DType))}"
                found = f"object type {descriptor.object_type}" if descriptor.object_type else descriptor.dtype
                raise InputError(f"{source}: {kind} {index}: {expected}, found {found}", "Export it with such a type.")
            lines.append(f"  {kind}{index}: {{{_definition(as_tensor(kind, descriptor))}}}")
    lines += [
        "tolerance: 0  # the largest error allowed against the outputs in vectors/*.npz, in codes",
        f'# pins: {{TARGET: "{sha256(data)}"}}  # to accept no other NBG',
    ]
    return "\n".join([*lines, ""])


def _definition(tensor: Tensor) -> str:
    text = f"dtype: {tensor.dtype}, shape: {list(tensor.shape) or [1]}, quantisation: {tensor.quantisation}"
    if tensor.scales:
        return f"{text}, scale: {np.float32(tensor.scale)!s}, zero_point: {tensor.zero_point}"
    return text if tensor.position is None else f"{text}, position: {tensor.position}"
