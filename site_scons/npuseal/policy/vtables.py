"""Where a libtim-vx.so keeps its virtual methods, read from the relocations that fill its vtables.

TIM-VX has no stable ABI. A program calls these methods by offset, so it links and loads with any release.
"""

import itertools
from collections.abc import Mapping

from npuseal.policy.elf import Elf
from npuseal.targets.releases import OLDER, RELEASES

SLOT_BYTES = 8
FIRST_SLOT = 16  # an object points past its vtable's offset-to-top and type information
VTABLES = {
    "Context": "_ZTVN3tim2vx11ContextImplE",
    "Graph": "_ZTVN3tim2vx9GraphImplE",
    "Tensor": "_ZTVN3tim2vx10TensorImplE",
}
METHODS = {
    "Context::CreateGraph": "_ZN3tim2vx11ContextImpl11CreateGraphEv",
    "Graph::CreateTensor": "_ZN3tim2vx9GraphImpl12CreateTensorERKNS0_10TensorSpecEPKv",
    "Graph::Compile": "_ZN3tim2vx9GraphImpl7CompileEv",
    "Graph::CompileToBinary": "_ZN3tim2vx9GraphImpl15CompileToBinaryEPvPm",
    "Graph::Run": "_ZN3tim2vx9GraphImpl3RunEv",
    "Tensor::CopyDataToTensor": "_ZN3tim2vx10TensorImpl16CopyDataToTensorEPKvj",
    "Tensor::CopyDataFromTensor": "_ZN3tim2vx10TensorImpl18CopyDataFromTensorEPv",
}


def vtables_of(elf: Elf) -> dict[str, int] | None:
    """Each method's offset, with the keys of `Abi.vtables`. None if the library does not show them all."""
    addresses = {symbol.name: symbol.address for symbol in elf.symbols if symbol.is_defined}
    # A library that was linked with -Bsymbolic names no symbol in a slot, and gives only the address.
    pointers = {
        each.address: each.addend + (elf.symbols[each.symbol].address if each.symbol else 0) for each in elf.relocations
    }
    found = {}
    for method, symbol in METHODS.items():
        vtable = addresses.get(VTABLES[method.partition("::")[0]])
        if vtable is None or symbol not in addresses:
            return None
        places = itertools.takewhile(pointers.__contains__, itertools.count(vtable + FIRST_SLOT, SLOT_BYTES))
        slots = [pointers[place] for place in places]
        if slots.count(addresses[symbol]) != 1:
            return None
        found[method] = SLOT_BYTES * slots.index(addresses[symbol])
    return found


def release_of(vtables: Mapping[str, int]) -> str:
    """The releases that have this layout, as words for a message, such as "TIM-VX 1.1.88 to 1.2.22"."""
    names = [layout.releases for layout in (*reversed(OLDER), *RELEASES.values()) if layout.vtables == vtables]
    return f"TIM-VX {' or '.join(dict.fromkeys(names))}" if names else "an unknown release of TIM-VX"
