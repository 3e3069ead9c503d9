"""Build a valid NBG, break one thing, expect the one error."""

import contextlib
import hashlib
import json
import os
import re
import tracemalloc
import zlib
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from nbg_files import VERSIONS, TensorSpec, build_nbg, words
from npuseal.cli import commands
from npuseal.errors import InputError, RefusedError
from npuseal.nbg import Quantisation, examine, parse

OLD, V1, V2, V2_5 = 0x10014, 0x10020, 0x20000, 0x20005
WITH_CRC = (0x1001E, V1, V2, V2_5)
seeded = settings(derandomize=True, deadline=None, database=None)


def poke(version, offset, value, section=None):
    """A valid file with `value`, a word or bytes, written at `offset` of the file or of a section."""
    data = build_nbg(version=version)
    if section:
        offset += next(s.offset for s in parse(data, "a.nb").sections if s.type == section)
    value = words(value) if isinstance(value, int) else value
    return data[:offset] + value + data[offset + len(value) :]


def run(path, *options):
    return CliRunner().invoke(commands, ["nbg", str(path), *options], catch_exceptions=False)


@pytest.fixture
def describe(tmp_path):
    def on(data, *options):
        (tmp_path / "a.nb").write_bytes(data)
        return run(tmp_path / "a.nb", *options)

    return on


def assert_regions_restore(data):
    regions = parse(data, "a.nb").regions
    assert [region.offset for region in regions] == [0, *(region.end for region in regions[:-1])]
    assert b"".join(data[region.offset : region.end] for region in regions) == data


@pytest.mark.parametrize("version", VERSIONS, ids=hex)
def test_every_version_is_read(version):
    inputs = [TensorSpec((3, 2), "int8", "x", scale=0.5, zero_point=-3), TensorSpec((5,), 9, "y")]
    outputs = [TensorSpec((1, 2, 3, 4), "int16", "x", fixed_point_pos=-2)]
    nbg = parse(build_nbg(version=version, product=0xAD, inputs=inputs, outputs=outputs), "a.nb")
    assert (nbg.version, nbg.product, nbg.network_name) == (version, 0xAD, "network")
    assert nbg.layers == ("Conv", "LUT")
    assert nbg.crc_valid is (True if version in WITH_CRC else None)
    assert [(t.name, t.dims, t.dtype, t.quantisation) for t in nbg.inputs + nbg.outputs] == [
        ("x", (3, 2), "int8", Quantisation("affine", 0.5, -3)),
        ("y", (5,), "format 9", Quantisation("none")),
        ("x", (1, 2, 3, 4), "int16", Quantisation("dynamic_fixed_point", fixed_point_pos=-2)),
    ]


def test_a_trailer_is_kept():
    data = build_nbg(version=0x1000B, trailer=b"built for a box")
    assert parse(data, "a.nb").describe()["trailer_bytes"] == 15
    assert_regions_restore(data)


@pytest.mark.parametrize("version", [V1, V2, V2_5], ids=hex)
def test_unknown_sections_are_kept_and_dynaio_is_optional(version):
    nbg = parse(build_nbg(version=version, replace={33: b"new", 20: None, 26: None}), "a.nb")
    assert "section 33" in [region.owner for region in nbg.regions]
    assert nbg.describe()["dynaio_entries"] == 0


@pytest.mark.parametrize("data", [b"", b"VPM", b"\x7fELF" + bytes(600)], ids=["empty", "short", "ELF"])
def test_other_files_are_an_input_error(data):
    with pytest.raises(InputError, match=r"a\.nb: expected an NBG"):
        parse(data, "a.nb")


ENTRY = 60 + 44  # of section 38, the second in a v2 directory
BROKEN = {
    "header: expected a file of at least 12 bytes, found 8": build_nbg()[:8],
    "header: expected a file of at least 60 bytes, found 59": build_nbg()[:59],
    "the layout of version 0x00020001 (product 0x1000000e) is unknown": poke(V2, 4, 0x20001),
    # The v1 container
    "directory: expected a file of at least 648 bytes, found 400": build_nbg(version=V1)[:400],
    "section 21: expected a file of at least": build_nbg(version=V1)[:-1],
    "section 1 overlaps directory": poke(V1, 376, 640),
    "section 2 overlaps section 1": poke(V1, 384, 652),
    "section 1: expected one or more whole records of 116 bytes, found 115": poke(V1, 380, 115),
    "command size code of section 7: expected 0 or 1, found 2": poke(V1, 92, 2 << 2),
    "command size code of section 8: expected 0 or 1, found 3": poke(V1, 92, 3 << 5),
    "padding before section 19: expected zeros, found 0x01": poke(V1, -1, b"\1", 19),
    "trailer: expected ASCII, found 0xff": build_nbg(version=0x1000B, trailer=b"ok\xff"),
    # The v2 container
    "file size: expected": build_nbg()[:-1],
    "offset, size and number of sub-headers: expected [48, 12, 1], found [48, 12, 2]": poke(V2, 32, 2),
    "offset and entry size of the directory: expected [60, 44], found [60, 48]": poke(V2, 52, 48),
    "directory: expected at most 256 entries, found 4294967295": poke(V2, 56, 0xFFFFFFFF),
    "directory: expected a file of at least 11,324 bytes": poke(V2, 56, 256),
    "directory: expected each section type once, found 7 twice": poke(V2, ENTRY, 7),
    "directory: expected section 35, found none": build_nbg(replace={35: None}),
    "directory: expected section 40, found none": build_nbg(replace={40: None}),
    "offset of section 38: expected": poke(V2, ENTRY + 4, 0),
    "record size of section 38: expected 4, found 2": poke(V2, ENTRY + 32, 2),
    "section 38: expected one or more whole records of 4 bytes, found 0": build_nbg(replace={38: b""}),
    "section 7: expected one or more whole records of 0 bytes": poke(V2, 60 + 44 * 6 + 32, 0),
    "padding before section 19: expected zeros, found 0x02": poke(V2, -1, b"\2", 19),
    "bytes after the last section: expected 0, found 1": poke(V2, 16, len(build_nbg()) + 1) + b"\0",
    # Counts
    "number of layers: expected 9, found 2": poke(V1, 76, 9),
    "number of operations: expected 9, found 5": poke(V1, 80, 9),
    "number of inputs: expected 9, found 1": poke(V1, 84, 9),
    "number of outputs: expected 9, found 1": poke(V1, 88, 9),
    "number of inputs: expected 8, found 1": poke(V2, 64, 8, 35),
    "number of outputs: expected 8, found 1": poke(V2, 68, 8, 35),
    "number of layers: expected 8, found 2": poke(V2, 72, 8, 35),
    "operations in all layers: expected 8, found 2": poke(V2, 76, 8, 35),
    "number of operations: expected 6, found 5": poke(V2, 80, 9, 35),
    "records in section 35: expected 1, found 2": build_nbg(replace={35: bytes(440)}),
    # Names and tensors
    "name of network: expected ASCII ending in a NUL": poke(V1, 12, b"n" * 64),
    "name of layer 1: expected ASCII": poke(V2, 76, b"\x9b", 3),
    "name of output 0: expected ASCII": build_nbg(outputs=[TensorSpec(name="é")]),
    "rank of input 0: expected at most 6, found 7": poke(V2, 0, 7, 1),
    "rank of input 0: expected at most 4, found 5": poke(0x10009, 0, 5, 1),
    "quantisation kind of output 0: expected 0, 1 or 2, found 3": poke(V2, 36, 3, 2),
    "scale of input 0: expected a finite number, found nan": poke(V2, 36, 2, 1),
    # Pairs
    "sections 26 and 20: expected both or neither, found only 26": build_nbg(replace={20: None}),
    "sections 25 and 19: expected both or neither, found only 19": build_nbg(replace={25: None}),
    "entry 0 of section 14: expected a range within bytes 0 to 4 of section 15": poke(V2, 4, 5, 14),
    "entry 1 of section 23: expected a range within bytes 4 to 16": poke(OLD, 8, 3, 23),
    "entry 1 of section 27: expected a range within bytes 4 to 8": poke(V1, 8, bytes(8), 27),
    "unused bytes of section 24: expected zeros, found 0x01 at offset 5": poke(V2, 5, b"\1", 24),
    "unused bytes of section 20: expected zeros, found 0x61 at offset 3": poke(V2, 4, 3, 26),
    # Indexes
    "first operation: expected kind 0xffff, found kind 0x1": poke(V2, 0, 1, 4),
    "command of operation 1: expected an index below 1 into section 7, found 1": poke(V2, 36, 1, 4),
    "command of operation 2: expected an index below 1 into section 8, found 1": poke(V2, 68, 1, 4),
    "command of operation 3: expected an index below 0 into section 9": build_nbg(replace={9: None}),
    "layer of operation 1: expected an index below 2 into section 3, found 2": poke(V2, 40, 2, 4),
    "load state of operation 0: expected an index below 2 into section 27": poke(V2, 12, 2, 4),
    "load state of operation 0: expected an index below 3 into section 23": poke(OLD, 12, 3, 4),
    "patches of operation 1: expected an index below 2 into section 10, found 2": poke(V2, 52, 2, 4),
    "state of start-up operation 0: expected an index below 1 into section 14": poke(V1, 0, 1, 13),
    "patches of start-up operation 0: expected an index below 2": poke(V1, 8, 3, 13),
    # Checksums
    "section 40: expected a CRC for section 8, found none": build_nbg(replace={40: words(7, 0)}),
    "section 40: expected one CRC per section present, found a spare one for 7": poke(V2, 8, 7, 40),
    "section 40: expected one CRC per section present, found a spare one for 5": poke(V2, 8, 5, 40),
    "CRC of section 7: expected 0x00000001": poke(V2, 4, 1, 40),
    "CRC of section 24: expected": poke(V2_5, 8, b"W", 24),
    "CRC of the file: expected 0x00000001": poke(V1, 108, 1),
    "CRC of the file: expected 0x00000002": poke(V2, 12, 2),
}


@pytest.mark.parametrize("message", BROKEN)
def test_one_fault_gives_its_error(message):
    with pytest.raises(RefusedError, match=f"^{re.escape(f'a.nb: {message}')}") as caught:
        parse(BROKEN[message], "a.nb")
    assert caught.value.hint


@pytest.mark.parametrize("version", WITH_CRC, ids=hex)
def test_the_crc_covers_the_sections_and_except_in_v2_0_the_header(version):
    assert examine(poke(version, 0, 1, 10), "a.nb")[0].crc_valid is False
    assert examine(poke(version, 8, 0xAD), "a.nb")[0].crc_valid is (version == V2)


@pytest.mark.parametrize("version", WITH_CRC, ids=hex)
def test_a_large_file_costs_one_crc_pass_and_no_copy(version, monkeypatch):
    data = build_nbg(version=version, weights=b"\1" * (4 << 20))
    sizes, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda part, crc=0: sizes.append(len(part)) or crc32(part, crc))
    tracemalloc.start()
    try:
        parse(memoryview(data), "a.nb")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 4 << 20 < sum(sizes) <= len(data)
    assert peak < 256 << 10


def test_the_signature_is_what_the_docs_define():
    """Bundles store signatures: if this fails, the change breaks every bundle already sealed."""
    inputs, outputs = [TensorSpec((3, 2), "int8", scale=0.5, zero_point=-3)], [TensorSpec(fixed_point_pos=7)]
    text = (
        '{"inputs":[[[3,2],3,0,["affine",0.5,-3,null]]],'
        '"outputs":[[[4,1],1,0,["dynamic_fixed_point",null,null,7]]],"product":173,'
        '"sections":[[1,472,116],[2,588,116],[3,704,152],[4,856,120],[7,976,128],[8,1104,192],'
        '[9,1296,4],[10,1300,56],[23,1356,24],[24,1408,16]],"version":65547}'
    )
    nbg = parse(build_nbg(version=0x1000B, product=0xAD, inputs=inputs, outputs=outputs), "a.nb")
    assert nbg.signature == hashlib.sha256(text.encode()).hexdigest()


def test_the_signature_ignores_names_and_the_values_of_weights():
    other = build_nbg(name="other", inputs=[TensorSpec(name="other")], weights=b"retuned!")
    assert parse(other, "b.nb").signature == parse(build_nbg(), "a.nb").signature


@seeded
@given(st.sampled_from(VERSIONS), st.binary(min_size=1, max_size=600), st.integers(1, 4))
def test_regions_restore_the_file(version, weights, inputs):
    assert_regions_restore(build_nbg(version=version, weights=weights, inputs=[TensorSpec()] * inputs))


@settings(seeded, max_examples=500)
@given(st.sampled_from(VERSIONS), st.randoms(use_true_random=False))
def test_mutations_raise_only_our_errors(version, random):
    data = bytearray(build_nbg(version=version))
    for _ in range(random.randint(1, 3)):
        offset = random.randrange(len(data) // 4) * 4
        data[offset : offset + 4] = words(random.choice([0, 1, 40, 0xFFFFFFFF, random.getrandbits(32)]))
    with contextlib.suppress(InputError, RefusedError):
        nbg, _ = examine(bytes(data), "a.nb")
        json.dumps([nbg.describe(), nbg.signature], allow_nan=False)
        assert sum(region.size for region in nbg.regions) == len(data)


@pytest.mark.parametrize("version", VERSIONS, ids=hex)
def test_every_truncation_is_refused(version):
    data = memoryview(build_nbg(version=version))
    for size in range(4, len(data)):
        with pytest.raises(RefusedError):
            parse(data[:size], "a.nb")


def test_the_command_describes_a_file(describe):
    result = describe(build_nbg(inputs=[TensorSpec((3, 2), "uint8", "x", scale=0.5, zero_point=3)]))
    assert result.exit_code == 0
    assert "x: uint8, dims [3, 2], affine with scale 0.5 and zero point 3" in result.stdout
    assert ", valid" in result.stdout


def test_the_command_says_unchecked_for_a_version_without_crc(describe):
    text, as_json = describe(build_nbg(version=OLD)), describe(build_nbg(version=OLD), "--json")
    assert (text.exit_code, as_json.exit_code) == (0, 0)
    assert "unchecked" in text.stdout
    assert json.loads(as_json.stdout)["crc_valid"] is None


@pytest.mark.parametrize("version", WITH_CRC, ids=hex)
def test_the_command_describes_a_file_with_a_wrong_crc_and_fails(describe, version):
    data = poke(version, 8, b"W", 24)
    text, as_json = describe(data), describe(data, "--json")
    assert (text.exit_code, as_json.exit_code) == (1, 1)
    assert "MISMATCH" in text.stdout
    assert json.loads(as_json.stdout)["crc_valid"] is False
    assert "CRC of" in as_json.stderr


@pytest.mark.parametrize(("data", "status", "verdict"), [(b"VPMN", 1, "refused"), (b"text", 2, "error")])
def test_the_command_reports_what_it_cannot_describe(describe, data, status, verdict):
    result = describe(data, "--json")
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (status, verdict)


def test_names_cannot_drive_the_terminal(describe):
    name = "\x1b]0;x\x07\r\n\x7f"
    result = describe(build_nbg(name=name, layers=[name], inputs=[TensorSpec(name=name)]))
    assert result.stdout.count(r"\x1b]0;x\x07\r\n\x7f") == 3
    assert result.stdout.replace("\n", "").isprintable()


# Real files are not in the repository, so these tests exist only where a folder of them does.
if folder := os.environ.get("NPUSEAL_NBG_CORPUS"):
    CORPUS = Path(folder)
    EXPECTED = json.loads((CORPUS / "expected.json").read_bytes())

    @pytest.mark.parametrize("name", EXPECTED)
    def test_a_real_file_is_described_as_expected(name):
        result = run(CORPUS / name, "--json")
        assert (result.exit_code, json.loads(result.stdout)) == (0, EXPECTED[name])

    @pytest.mark.parametrize("name", EXPECTED)
    def test_regions_restore_a_real_file(name):
        assert_regions_restore((CORPUS / name).read_bytes())
