"""Hold an NBG against the target and the graph that it claims to be for, or write the contract that it keeps."""

from collections.abc import Iterator
from typing import cast

from npuseal import nbg as container
from npuseal.backend.plan import vendor_order
from npuseal.errors import RefusedError
from npuseal.graph.model import DType, Graph, Tensor
from npuseal.schema import Bytes
from npuseal.targets.target import Origin, Target

SIMULATOR_FALLBACK = 0x10000020  # what it compiles for when it does not know the name that it was given


def check_nbg(
    data: Bytes, source: str, graph: Graph, target: Target, origin: Origin | None = None, *, is_shipped: bool = True
) -> container.Nbg:
    """The version matters only in what is shipped."""
    nbg = container.parse(data, source)
    if nbg.product != target.chip.customer_id:
        hint = "It was compiled for another chip."
        if nbg.product == SIMULATOR_FALLBACK:
            hint = f"The simulator silently picks this chip for a name that it does not know: check {target.chip.name}."
        expected = f"expected product {target.chip.customer_id:#010x} for the target {target.name}"
        raise RefusedError(f"{source}: {expected}, found {nbg.product:#010x}", hint)
    is_any_version = not is_shipped or (origin == "device" and target.device_sets_nbg_version)
    if nbg.version not in target.nbg_versions and not is_any_version:
        versions = " or ".join(f"{version:#010x}" for version in target.nbg_versions)
        raise RefusedError(
            f"{source}: expected NBG version {versions} for the target {target.name}, found {nbg.version:#010x}",
            "If this is the firmware that you mean, add its version to the target's nbg_versions, or set "
            "device_sets_nbg_version = true."
            if origin == "device"
            else "Use a compiler that matches the device's driver. If that loads this version, add it to the target's "
            "nbg_versions.",
        )
    if mismatches := list(_mismatches(nbg, graph)):
        raise RefusedError(
            "\n  ".join([f"{source} does not match the graph {graph.name}", *mismatches]),
            "Inputs and outputs are matched by position. The driver would refuse this without a word, or crash.",
        )
    return nbg


def require_real_chip(nbg: container.Nbg, source: str, target: Target) -> None:
    """For what is to reach a board."""
    if nbg.is_simulation_mode and target.mode == "export":
        raise RefusedError(
            f"{source}: its NBG was compiled in simulation mode, for a cut-down chip, and {target.name} is a board",
            "A board may load it and compute nonsense. Build it again, and approve the new bundle.",
        )


def check_import(digest: str, source: str, graph: Graph, target: Target) -> None:
    """What an NBG made elsewhere must pass, besides `check_nbg`."""
    if "imported" not in target.origins:
        accepted = f"the target {target.name} accepts {', '.join(target.origins)}"
        raise RefusedError(f"{source}: its origin is imported, and {accepted}")
    if (pinned := graph.pins.get(target.name, digest)) != digest:
        raise RefusedError(
            f"{source}: expected SHA-256 {pinned}, which {graph.name} pins for {target.name}, found {digest}",
            "If this is the NBG that you mean, change the graph's `pins`.",
        )


def as_tensor(name: str, found: container.Tensor) -> Tensor:
    """An NBG's descriptor in the graph's terms, unvalidated."""
    kind = found.quantisation
    return Tensor.model_construct(
        name=name,
        dtype=cast("DType", found.dtype),
        shape=vendor_order(found.dims),
        scales=() if kind.scale is None else (kind.scale,),
        zero_point=kind.zero_point or 0,
        position=kind.fixed_point_pos,
    )


def _mismatches(nbg: container.Nbg, graph: Graph) -> Iterator[str]:
    for kind, names, descriptors in (("input", graph.inputs, nbg.inputs), ("output", graph.outputs, nbg.outputs)):
        if len(names) != len(descriptors):
            yield f"expected {len(names)} {kind}s, found {len(descriptors)}"
            continue
        for index, (expected, descriptor) in enumerate(zip(graph.select(names), descriptors, strict=True)):
            found = as_tensor(expected.name, descriptor)
            if _essence(found) != _essence(expected) or descriptor.object_type != 0:
                yield f"{kind} {index} ({expected.name}): expected {expected.describe()}; found {found.describe()}"


def _essence(tensor: Tensor) -> object:
    """The driver ignores leading axes of size 1."""
    first = next((axis for axis, size in enumerate(tensor.shape) if size != 1), len(tensor.shape))
    return tensor.dtype, tensor.shape[first:], tensor.scales, tensor.zero_point, tensor.position
