"""The ELF reader agrees with pyelftools, and answers bad input with a clear error."""

import io
import struct

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st

from binaries import CROSS, NATIVE, compiled, target, without_section_headers
from bundles import DEFAULTS
from npuseal.build.outputs import read_graph
from npuseal.errors import InputError
from npuseal.policy import Subject, check
from npuseal.policy.elf import parse_elf

SAMPLES = {
    "program": compiled,
    "x86-64": lambda: compiled(compiler=NATIVE),
    "sysv hash": lambda: compiled("-Wl,--hash-style=sysv"),
    "32-bit": lambda: compiled("-m32 -shared -nostdlib", compiler=NATIVE, source="int g(); int f() { return g(); }"),
    "big-endian": lambda: compiled("-mbig-endian -shared -nostdlib", source="int g(); int f() { return g(); }"),
    "libm": lambda: NATIVE.runtime_library("libm.so.6").read_bytes(),
    "libgcc_s": lambda: CROSS.runtime_library("libgcc_s.so.1").read_bytes(),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_tables_agree_with_pyelftools(name):
    data = SAMPLES[name]()
    ours, theirs = parse_elf(data, name), ELFFile(io.BytesIO(data))
    section, versions, needs = theirs.get_section_by_name, {}, {}
    for library, entries in section(".gnu.version_r").iter_versions() if section(".gnu.version_r") else []:
        found = {entry["vna_other"]: entry.name for entry in entries}
        versions |= found
        needs[library.name] = list(found.values())
    for definition, names in section(".gnu.version_d").iter_versions() if section(".gnu.version_d") else []:
        if definition["vd_ndx"] > 1:
            versions[definition["vd_ndx"]] = next(names).name
    indexes, expected = section(".gnu.version"), []
    for number, symbol in enumerate(section(".dynsym").iter_symbols()):
        index = indexes.get_symbol(number)["ndx"] if indexes else None
        version = versions[index & 0x7FFF] if isinstance(index, int) else ""
        expected.append((symbol.name, symbol["st_value"], symbol["st_shndx"] != "SHN_UNDEF", version))
    assert ours.imports
    assert [(each.name, each.address, each.is_defined, each.version) for each in ours.symbols] == expected
    assert ours.version_needs == needs
    assert ours.needed == [tag.needed for tag in section(".dynamic").iter_tags("DT_NEEDED")]
    tables = [*theirs.iter_sections("SHT_RELA"), *theirs.iter_sections("SHT_REL")]
    relocations = {(r["r_offset"], r["r_info_type"], r["r_info_sym"]) for t in tables for r in t.iter_relocations()}
    assert {each[:3] for each in ours.relocations} == relocations


def test_section_headers_only_name_functions():
    whole, bare = parse_elf(compiled(), "a"), parse_elf(without_section_headers(compiled()), "a")
    assert (bare.symbols, bare.relocations, bare.needed) == (whole.symbols, whole.relocations, whole.needed)
    assert "main" in whole.functions.values()
    assert not bare.functions


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: b"", "expected an ELF file, found an empty one"),
        (lambda _: b"#!/bin/sh\n", "expected an ELF file, found one that begins with b'#!/bin/s'"),
        (lambda data: data[:40], "the header ends at byte 64, but the file has 40"),
        (lambda data: data[:-1], "the section table ends at byte"),
        (lambda data: data[:4] + b"\3" + data[5:], "expected class and byte order 1 or 2, found 3 and 1"),
        (lambda data: data[:0x36] + b"\1" + data[0x37:], "the program headers have the wrong size"),
        (lambda data: data[:0x38] + b"\0" + data[0x39:], "it has no segment to load"),
        (lambda _: compiled("-c"), "expected a linked program or shared library, found ET_REL"),
    ],
)
def test_bad_files_are_explained(change, message):
    with pytest.raises(InputError) as error:
        parse_elf(change(compiled()), "a.out")
    assert error.value.message.startswith("a.out: ")
    assert message in error.value.message
    assert error.value.hint


def test_every_truncation_is_an_error():
    data = compiled("-s")
    for size in [*range(130), *range(130, len(data), len(data) // 100)]:
        with pytest.raises(InputError):
            parse_elf(data[:size], "a.out")


@pytest.fixture(scope="module")
def original(built):
    """The compile binary, the parts of it that are read, and what it is held against."""
    data = (built / "build/sim/erf_mask/bin/compile").read_bytes()
    file = ELFFile(io.BytesIO(data))
    parts = [(0, 64), (file["e_phoff"], 56 * file["e_phnum"]), (file["e_shoff"], 64 * file["e_shnum"])]
    parts += [
        (s["sh_offset"], s["sh_size"]) for s in file.iter_sections() if s["sh_size"] and s["sh_type"] != "SHT_NOBITS"
    ]
    policies = [DEFAULTS.policy(name) for name in ("hardening", "compile")]
    return data, parts, policies, target(), read_graph(built / "build/sim/erf_mask")


PATCHES = st.binary(min_size=1, max_size=4) | st.sampled_from(
    [struct.pack("<Q", value) for value in (0, 1, 1 << 31, 1 << 63, (1 << 64) - 1)]
)


@settings(max_examples=80)
@given(random=st.randoms(use_true_random=True), patches=st.lists(PATCHES, min_size=1, max_size=4))
def test_a_mutated_binary_gets_a_verdict_or_an_input_error(original, random, patches):
    data, parts, policies, sim, graph = original
    changed = bytearray(data)
    for patch in patches:
        start, size = random.choice(parts)
        offset = start + random.randrange(size) // len(patch) * len(patch)
        changed[offset : offset + len(patch)] = patch
    try:
        elf = parse_elf(bytes(changed), "a.out")
    except InputError:
        return
    for policy in policies:
        report = check(policy, Subject(elf, sim, graph))
        assert (report.verdict == "pass") == (not any(result.failed for result in report.results))
