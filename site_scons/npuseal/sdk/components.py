"""Classify an ELF file from its bytes, and hold it to the code that a review locks."""

import re
import struct
from collections.abc import Iterable

from elftools.elf.enums import ENUM_E_MACHINE

from npuseal.errors import InputError, RefusedError
from npuseal.policy.elf import MACHINES, Elf, parse_elf
from npuseal.schema import Bytes, sha256
from npuseal.sdk.inventory import PROFILE_VARIABLE, SIMULATOR_VARIABLE, Component, Role
from npuseal.sdk.review import CodeRange

MAX_ELF_BYTES = 64 << 20  # a larger one is searched and hashed, but its tables are not read
MAX_NEEDED = 256
MAX_VERSIONS = 16
OVERLAP = 128  # longer than any marker
NUMBER = rb"\d{1,9}(?:\.\d{1,9}){1,4}"
MARKERS = {
    "sdk": re.compile(rb"\$VERSION\$(%b(?::\d{1,12})?)\$" % NUMBER),
    "ovxlib": re.compile(rb"OVXLIB_VERSION==(%b)\0" % NUMBER),
    "viplite": re.compile(rb"VIPLite driver software version (%b)[^\d.]" % NUMBER),
    "variable": re.compile(rb"(V(?:IV_GPU_FILE|SIMULATOR_CONFIG))\0"),
}
GETENV = {"getenv", "secure_getenv", "gcoOS_GetEnv"}
SHADER_COMPILER = re.compile(r"vcompiler|vcCompiler|lib(CLC|VSC|GLSLC|SPIRV)")
DEFINES: dict[Role, set[str]] = {
    "tim-vx": {"_ZN3tim2vx9GraphImpl15CompileToBinaryEPvPm"},
    "ovxlib": {"vsi_nn_GenerateNBG"},
    "openvx": {"vxGenerateNBG"},
    "viplite": {"vip_create_network"},
    "shader compiler": {"gcCompileKernel", "gcCompileShader"},
    "driver": {"gcoOS_GetEnv"},
}
MACHINE_NAMES = {number: MACHINES.get(name, name) for name, number in ENUM_E_MACHINE.items() if isinstance(number, int)}


def classify(path: str, chunks: Iterable[Bytes], locks: Iterable[CodeRange] = ()) -> Component:
    data, markers, is_whole = _search(chunks)
    elf, problem = None, f"it is over the limit of {MAX_ELF_BYTES:,} bytes"
    if is_whole:
        try:
            elf, problem = parse_elf(memoryview(data), ""), ""
        except InputError as error:
            problem = error.message.removeprefix(": ")
    if elf and (len(elf.needed) > MAX_NEEDED or max(map(len, [elf.soname, *elf.needed])) > 255):
        elf, problem = None, f"it needs over {MAX_NEEDED} libraries, or one with an impossible name"
    for lock in locks:
        _check_lock(lock, elf, problem)
    machine, is_dynamic = _header(data)
    variables = markers.pop("variable", set())
    if elf and is_dynamic and not any(symbol.name in GETENV for symbol in elf.symbols):
        variables = set()  # it holds the name, and has no way to look it up
    role = _role(path.rpartition("/")[2], elf, variables)
    if "sdk" in markers and (role == "viplite" or machine not in {"x86-64", "x86"}):
        markers["viplite" if role == "viplite" else "runtime"] = markers.pop("sdk")
    return Component(
        machine=machine,
        linkage="dynamic" if is_dynamic else "static",
        role=role,
        versions={kind: tuple(sorted(found)) for kind, found in markers.items()},
        reads=tuple(sorted(variables)),
        soname=elf.soname if elf else "",
        needed=tuple(elf.needed if elf else ()),
        problem=problem,
    )


def reads_profile(component: Component) -> bool:
    """On behalf of a graph: a shader compiler's reading does not count."""
    return PROFILE_VARIABLE in component.reads and component.role != "shader compiler"


def _search(chunks: Iterable[Bytes]) -> tuple[bytearray, dict[str, set[str]], bool]:
    data, window, size = bytearray(), b"", 0
    markers: dict[str, set[str]] = {}
    for chunk in chunks:
        window = window[-OVERLAP:] + chunk
        for kind, pattern in MARKERS.items():
            for found in pattern.findall(window):
                if len(markers.setdefault(kind, set())) < MAX_VERSIONS:
                    markers[kind].add(found.decode())
        size += len(chunk)
        if size <= MAX_ELF_BYTES:
            data += chunk
    return data, markers, size <= MAX_ELF_BYTES


def _header(data: bytearray) -> tuple[str, bool]:
    """The machine, and whether it has PT_INTERP or PT_DYNAMIC. This is known even of a file that was not parsed."""
    order = ">" if data[5:6] == b"\2" else "<"
    try:
        machine, table, stride, count = struct.unpack_from(
            order + ("18xH12xQ14xHH" if data[4:5] == b"\2" else "18xH8xI10xHH"), data
        )
        kinds = {struct.unpack_from(f"{order}I", data, table + stride * index)[0] for index in range(min(count, 256))}
    except (struct.error, OverflowError):
        return "unknown", False
    return MACHINE_NAMES.get(machine, "unknown"), bool(kinds & {2, 3})


def _role(name: str, elf: Elf | None, variables: set[str]) -> Role:
    if SHADER_COMPILER.match(name) or (elf and SHADER_COMPILER.match(elf.soname)):
        return "shader compiler"
    defined = {symbol.name for symbol in elf.symbols if symbol.is_defined} if elf else set()
    fallback: Role = "simulator" if SIMULATOR_VARIABLE in variables else "other"
    return next((role for role, symbols in DEFINES.items() if symbols & defined), fallback)


def _check_lock(lock: CodeRange, elf: Elf | None, problem: str) -> None:
    def broken(finding: str) -> RefusedError:
        where = f"{lock.file}: the {lock.length:,} bytes of code at {lock.offset:#x}"
        return RefusedError(f"{where}: {finding}", "This is not the code that the contract was written for.")

    def address(code: Elf, offset: int, size: int) -> int:
        for segment in code.segments_of("PT_LOAD"):
            if segment.is_executable and 0 <= offset - segment.offset <= segment.file_size - size:
                return segment.address + offset - segment.offset
        raise broken(f"no executable segment holds {size:,} bytes at {offset:#x}")

    if elf is None:
        raise broken(problem)
    start = address(elf, lock.offset, lock.length)
    if (found := sha256(elf.data[lock.offset : lock.offset + lock.length])) != lock.sha256:
        raise broken(f"expected SHA-256 {lock.sha256}, found {found}")
    for call in lock.calls:
        following = address(elf, call, 5) + 5
        opcode, distance = struct.unpack_from("<Bi", elf.data, call)
        if elf.machine != "x86-64" or opcode != 0xE8 or not 0 <= following + distance - start < lock.length:
            raise broken(f"there is no x86-64 relative call into them at {call:#x}")
