"""The user's TIM-VX and the libraries that it needs, which are sealed under lib/."""

import re

from npuseal.errors import RefusedError
from npuseal.policy.elf import Elf, parse_elf
from npuseal.schema import Bytes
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
    return elf
