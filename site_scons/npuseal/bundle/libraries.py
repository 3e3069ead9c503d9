"""The user's TIM-VX and the libraries that it needs, which are sealed under lib/."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from npuseal.errors import RefusedError
from npuseal.policy.elf import Elf, parse_elf
from npuseal.policy.vtables import release_of, vtables_of
from npuseal.schema import Bytes
from npuseal.targets.releases import CURRENT, OLDER, PREVIOUS, RELEASES, WAY_FORWARD
from npuseal.targets.target import Target

TIM_VX = "libtim-vx.so"
BRIDGE_MARK = b"npuseal's virtual device"


def check_library(name: str, data: Bytes, source: str, target: Target) -> Elf:
    elf = parse_elf(data, source)
    if elf.machine != target.abi.machine:
        found = f"expected a library for {target.abi.machine}, found one for {elf.machine}"
        raise RefusedError(f"{source}: {found}", "Give the SDK that was built for the device, not for this machine.")
    if re.search(BRIDGE_MARK, data):
        raise RefusedError(f"{source}: expected the vendor's library, found npuseal's bridge to the simulator")
    if target.device.forbids(name):
        raise RefusedError(f"{source}: the target {target.name} forbids {name}", "Use a TIM-VX that does not need it.")
    if forbidden := [each for each in elf.needed if target.device.forbids(PurePosixPath(each).name)]:
        raise RefusedError(
            f"{source}: it needs {forbidden[0]}, and the target {target.name} forbids {forbidden[0]}",
            "Link TIM-VX without it, or with -Wl,--as-needed.",
        )
    return elf


def with_abi_of(tim_vx: Elf, source: str, target: Target) -> Target:
    """The target, with the vtables that programs must use to call this TIM-VX.

    The library only chooses among the layouts that npuseal knows, and only if the target names none.
    """
    vtables = vtables_of(tim_vx)
    if release := _older_release(tim_vx, vtables):
        raise too_old(source, release)
    if vtables is None or vtables == target.abi.vtables:
        return target
    if target.abi.names_tim_vx or vtables not in (CURRENT.vtables, PREVIOUS.vtables):
        raise other_vtables(source, vtables, target)
    return target.with_vtables(vtables)


def sealed_target(members: Mapping[str, Bytes], source: str, target: Target) -> Target:
    """The verifier's target, with the ABI of the TIM-VX among a bundle's members, since its programs load that one."""
    if (name := f"lib/{TIM_VX}") not in members:
        return target
    return with_abi_of(parse_elf(members[name], f"{source}: {name}"), f"{source}: {name}", target)


def too_old(source: str, release: str) -> RefusedError:
    return RefusedError(f"{source}: expected TIM-VX 1.1.57 or later, found {release}", WAY_FORWARD)


def other_vtables(source: str, vtables: dict[str, int], target: Target) -> RefusedError:
    table = "".join(f'\n"{method}" = {offset}' for method, offset in sorted(vtables.items()))
    names = [name for name, layout in RELEASES.items() if layout.vtables == vtables]
    setting = f"[abi.vtables]{table}"
    if names and "vtables" not in target.abi.model_fields_set:
        setting = f'abi.tim_vx = "{names[-1]}"' + f"  # or {', '.join(names[:-1])}" * (len(names) > 1)
    return RefusedError(
        f"{source}: expected the vtables of {release_of(target.abi.vtables)}, as the target {target.name} has them, "
        f"found those of {release_of(vtables)}",
        f"If this is the device's TIM-VX, put this in toolchains/targets/{target.name}.toml:\n{setting}",
    )


def _older_release(tim_vx: Elf, vtables: dict[str, int] | None) -> str | None:
    if vtables == PREVIOUS.vtables:  # which 1.1.50 shares. It has no GRUCell, and an older name for BuiltinOp
        names = " ".join(symbol.name for symbol in tim_vx.symbols)
        return "TIM-VX 1.1.50" if "3tim2vx11DirectMapOp" in names and "3ops7GRUCell" not in names else None
    return release_of(vtables) if vtables and any(vtables == layout.vtables for layout in OLDER) else None
