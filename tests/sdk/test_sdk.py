"""The seven static gates, contracts and evidence."""

import contextlib
import json
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from binaries import CROSS, NATIVE, compiled
from npuseal.errors import InputError, RefusedError
from npuseal.policy.elf import parse_elf
from npuseal.schema import canonical, sha256
from npuseal.sdk import components
from npuseal.sdk.components import classify
from npuseal.sdk.evidence import parse_evidence
from npuseal.sdk.gates import GATES
from npuseal.sdk.inspection import inspect
from npuseal.sdk.inventory import Words
from npuseal.sdk.review import Checksum, CodeRange, Interface, PackageReview, PackageSource, format_review, parse_review
from vendor_packages import (
    WAVE,
    driver,
    findings,
    good_files,
    gzipped,
    library,
    oci_files,
    package,
    profile,
    real_wheel,
    reviewed,
    shader_compiler,
    statuses,
    tar,
    tim_vx,
    zipped,
)

GAL = "sdk.tgz//lib/libGAL.so"
ZSTD = b"\x28\xb5\x2f\xfd...."


def inspected(folder, changed=None, **contract):
    archive = package(folder, good_files() | (changed or {}))
    return inspect(archive, WAVE, reviewed(archive, **contract))


@pytest.mark.slow
def test_the_real_wheel_is_blocked(project):
    result = project.npuseal("sdk", "inspect", real_wheel(), "--target", "wave", "--out", "evidence.json", status=3)
    assert "compiler_calls: 0" in result.stdout
    assert "Ask the vendor for" in result.stdout
    evidence = parse_evidence((project / "evidence.json").read_bytes(), "")
    emulator = evidence.inventory.components[evidence.graph_path.libraries["libEmulator.so"]]
    assert (emulator.role, emulator.reads) == ("simulator", ("VSIMULATOR_CONFIG",))
    assert emulator.versions == {"sdk": ("6.4.6:769531",)}
    assert not any("VIV_GPU_FILE" in each.reads for each in evidence.inventory.components.values())
    assert list(evidence.inventory.releases.values()) == ["package acuitylite 6.33.0"]
    assert list(statuses(evidence).values()) == ["fail", "pass", *["fail"] * 5, "blocked"]
    assert (evidence.graph_path.missing, set(evidence.ledger.model_dump().values())) == ((), {0})


def test_in_a_package_like_allwinners_a_shader_compiler_does_not_qualify_the_graph_path(tmp_path):
    simulator = {
        "lib/libGAL.so": driver("6.4.6:769531", reads="", needs="libEmulator.so"),
        "lib/libEmulator.so": library("libEmulator.so", holds="$VERSION$6.4.6:769531$", reads="VSIMULATOR_CONFIG"),
        **{name: data for name, data in good_files().items() if name.startswith(("lib/libO", "lib/libt"))},
    }
    wheel = zipped({"acuity-6.30.22.dist-info/METADATA": b"", "vsi_sdk.tar.gz": gzipped(tar(simulator))})
    tools = {f"VivanteIDE5.8.2/bin/{name}": shader_compiler("6.4.18:967862") for name in ("vcompiler", "vcCompiler")}
    image = tar(oci_files(tar({"./root/acuity.whl": wheel}), tar(tools | {"VivanteIDE5.8.2/chip.config": profile()})))
    (archive := tmp_path / "docker.zip").write_bytes(zipped({"inner.zip": zipped({"ubuntu-npu.tar": image})}))
    evidence = inspect(archive, WAVE, reviewed(archive))
    assert list(statuses(evidence).values()) == [*["pass"] * 4, *["fail"] * 3, "blocked"]
    assert "limited: only shader compilers read VIV_GPU_FILE: vcCompiler, vcompiler" in findings(evidence)
    assert "SDK 6.4.18:967862 is older than 6.4.22" in findings(evidence)
    assert "it reads VSIMULATOR_CONFIG in libEmulator.so, SDK 6.4.6:769531" in findings(evidence)
    assert sorted(evidence.inventory.releases.values()) == ["IDE 5.8.2", "package acuity 6.30.22"]
    static = [path for path, each in evidence.inventory.components.items() if each.linkage == "static"]
    assert sorted(path.rpartition("/")[2] for path in static) == ["vcCompiler", "vcompiler"]
    assert (evidence.verdict, evidence.ledger.compiler_calls) == ("blocked", 0)


def test_a_good_package_is_statically_qualified_with_no_process_started(tmp_path, monkeypatch):
    archive = package(tmp_path, good_files())
    monkeypatch.delattr(subprocess, "Popen")
    evidence = inspect(archive, WAVE, reviewed(archive))
    assert (evidence.verdict, evidence.request) == ("statically qualified", None)
    assert evidence.inventory.components["sdk.tgz//lib/libtim-vx.so"].closure == ("libGAL.so", "libOpenVX.so.1")


def without(ending):
    return {"files": lambda pins: {path: pin for path, pin in pins.items() if not path.endswith(ending)}}


def beside_driver(soname, reads="VIV_GPU_FILE", **source):
    return {"lib/libGAL.so": driver(reads=reads, needs=soname), f"lib/{soname}": library(soname, **source)}


def viplite(version):
    holds = f"VIPLite driver software version {version}-x"
    return beside_driver("libVIPlite.so", defines="vip_create_network", holds=holds)


def shader_backend():
    backend = library("libVSC.so", reads="VIV_GPU_FILE")
    return {"lib/libGAL.so": driver(reads="", needs="libVSC.so"), "lib/libVSC.so": backend}


# The gate, its finding, the files that differ from a good package's, and what differs in its contract.
FAILURES = [
    ("provenance", "source and the date", dict, {"source": PackageSource(location="a friend")}),
    ("provenance", "inner archives sdk.tgz", dict, without("sdk.tgz")),
    ("archive integrity", "packed with zstd", lambda: {"more.zst": ZSTD}, {}),
    ("exact profile", "there is no .config", lambda: {"chip.config": None}, {}),
    *(
        ("exact profile", "none of the 1 matches", lambda word=word: {"chip.config": profile(**{word: 0x9011})}, {})
        for word in Words._fields
    ),
    ("profile parser", "no component reads", lambda: {"lib/libGAL.so": driver(reads="VIV_GPU_FILE_NAME")}, {}),
    ("SDK version", "SDK 6.4.9:1 is older", lambda: {"lib/libGAL.so": driver("6.4.9:1")}, {}),
    ("SDK version", "ovxlib 1.2.25 is older", lambda: {"lib/libtim-vx.so": tim_vx("1.2.25")}, {}),
    ("SDK version", "VIPLite 1.13.0 is older", lambda: viplite("1.13.0"), {}),
    ("SDK version", "no VIPLite version", lambda: viplite(""), {}),
    ("SDK version", "no SDK version", lambda: {"lib/libGAL.so": driver(""), "vcompiler": shader_compiler()}, {}),
    ("SDK version", "one release family", lambda: beside_driver("libNN.so", holds="$VERSION$6.4.23:2$"), {}),
    ("NBG consumer", "does not read", lambda: {"lib/libGAL.so": driver(reads=""), "vcompiler": shader_compiler()}, {}),
    ("NBG consumer", "does not read", shader_backend, {}),
    ("NBG consumer", "does not read", lambda: {"lib/libGAL.so": driver(reads=""), "old/libGAL.so": driver()}, {}),
    ("ABI and ownership", "closure lacks libNN.so", lambda: {"lib/libGAL.so": driver(needs="libNN.so")}, {}),
    (
        "ABI and ownership",
        "closure lacks libNN.so",
        lambda: {"lib/libGAL.so": driver(needs="libNN.so"), "lib/libNN.so": library("libNN.so", compiler=CROSS)},
        {},
    ),
    (
        "ABI and ownership",
        "libNN.so needs is unknown",
        lambda: {"lib/libGAL.so": driver(needs="libNN.so"), "lib/libNN.so": driver()[:2000]},
        {},
    ),
    ("ABI and ownership", "headers lack tim/vx/graph.h", lambda: {"include/tim/vx/graph.h": None}, {}),
    ("ABI and ownership", "no licence", lambda: {"LICENSE": None}, {}),
    ("ABI and ownership", "does not pin libGAL.so", dict, without("libGAL.so")),
    ("ABI and ownership", "of errors, partial_output", dict, {"interface": Interface(input="a", output="b")}),
]


@pytest.mark.parametrize(("gate", "finding", "files", "contract"), FAILURES, ids=[row[1] for row in FAILURES])
def test_one_gate_alone_fails(tmp_path, gate, finding, files, contract):
    evidence = inspected(tmp_path, files(), **contract)
    assert [name for name, status in statuses(evidence).items() if status == "fail"] == [gate]
    assert finding in " ".join(evidence.gates[GATES.index(gate)].findings)
    assert evidence.verdict == "blocked"
    assert WAVE.chip.name in evidence.request


def test_what_does_not_stand_in_a_packages_way(tmp_path):
    older = {"old/libtim-vx.so": tim_vx("1.1.88"), "old/libOpenVX.so.1": library("libOpenVX.so.1")}
    runtime = {"arm/libGAL.so": library("libGAL.so", compiler=CROSS, holds="$VERSION$6.4.19.5.946407$")}
    loose = profile(revision=0x9002).replace(b" = 0x", b"\t=0x000").replace(b"\n", b" \r\n")
    files = older | runtime | viplite("2.0.0") | {"chip.config": loose, "more.zst": ZSTD}
    evidence = inspected(tmp_path, files, unread=("sdk.tgz//more.zst",))
    assert evidence.verdict == "statically qualified"
    assert evidence.inventory.components["sdk.tgz//arm/libGAL.so"].versions == {"runtime": ("6.4.19.5.946407",)}


def test_a_profile_is_its_five_lines_however_they_are_saved():
    lines = profile().splitlines()
    saved = b"\xef\xbb\xbf# Wave; 2\r\n" + b" // a word\r\n".join(lines[::-1]) + b"/* the\nend */"
    assert Words.parse(profile()) == Words.parse(saved) == Words.of(WAVE.chip)
    assert Words.parse(saved).encode() == profile()
    assert [Words.parse(b"\n".join(each)) for each in (lines[:4], [*lines, lines[0]], [*lines, b"x"])] == [None] * 3


WRONG = Checksum(size=1, sha256="0" * 64)


@pytest.mark.parametrize(
    ("contract", "problem"),
    [
        ({"package": WRONG}, "the package: expected 1 bytes"),
        ({"files": {"sdk.tgz": WRONG}}, "sdk.tgz: expected"),
        ({"files": lambda pins: {GAL: pins[GAL].model_copy(update={"sha256": WRONG.sha256})}}, "libGAL.so: expected"),
        ({"files": {"absent": WRONG}}, "found no such file"),
        ({"code": (CodeRange(file="absent", offset=0, length=1, sha256=WRONG.sha256),)}, "expected an ELF file"),
    ],
)
def test_a_wrong_pin_is_refused(tmp_path, contract, problem):
    with pytest.raises(RefusedError, match=problem):
        inspected(tmp_path, **contract)


def test_the_contracts_compiler_must_be_one(tmp_path):
    with pytest.raises(InputError, match="expected a TIM-VX"):
        inspected(tmp_path, compiler=GAL)


def test_a_contract_locks_code_and_the_calls_that_reach_it(tmp_path):
    source = "static int parse(void) { return 7; }\nint caller(void) { return parse() + 1; }"
    data = compiled("-shared -O0 -fno-stack-protector", source=source, compiler=NATIVE)
    at = {name: address for address, name in parse_elf(data, "").functions.items()}  # also their offsets, here
    call = data.index(b"\xe8", at["caller"])
    assert call + 5 + struct.unpack_from("<i", data, call + 1)[0] == at["parse"]

    def locked(offset=at["parse"], **changes):
        fields = {"file": "sdk.tgz//parser.so", "sha256": sha256(data[offset : offset + 8]), "calls": (call,)}
        return inspected(tmp_path, {"parser.so": data}, code=(CodeRange(offset=offset, length=8, **fields | changes),))

    assert "code ranges: 1" in findings(locked())
    for changes, problem in [
        ({"sha256": WRONG.sha256}, "expected SHA-256"),
        ({"calls": (call + 1,)}, "no x86-64 relative call"),
        ({"offset": at["caller"]}, "no x86-64 relative call"),
        ({"offset": len(data) - 8}, "no executable segment"),
    ]:
        with pytest.raises(RefusedError, match=problem):
            locked(**changes)


def test_markers_are_found_across_any_boundary():
    data = driver()
    whole = classify("libGAL.so", [data])
    assert (whole.versions, whole.reads) == ({"sdk": ("6.4.22:1000001",)}, ("VIV_GPU_FILE",))
    assert classify("libGAL.so", (data[start : start + 5] for start in range(0, len(data), 5))) == whole


def test_a_name_that_cannot_be_looked_up_is_not_read():
    assert classify("libGAL.so", [library("libGAL.so", holds="VIV_GPU_FILE")]).reads == ()


def test_a_huge_elf_file_is_still_searched(monkeypatch):
    monkeypatch.setattr(components, "MAX_ELF_BYTES", 1024)
    found = classify("libGAL.so", [driver()[:1024], driver()[1024:]])
    assert (found.machine, found.linkage, found.versions) == ("x86-64", "dynamic", {"sdk": ("6.4.22:1000001",)})
    assert "over the limit" in found.problem


@given(st.lists(st.tuples(st.integers(4, 1500), st.integers(0, 255)), max_size=8), st.integers(4, 20_000))
def test_any_damaged_elf_file_is_classified(edits, size):
    data = bytearray(driver())
    for place, value in edits:
        data[place] = value
    assert canonical(classify("a", [bytes(data[:size])]))


@given(st.text(st.characters(codec="utf-8")), st.binary(max_size=20))
def test_any_text_survives_a_draft_contract(text, noise):
    contract = PackageReview(compiler=text, package=WRONG, files={text: WRONG}, source=PackageSource(http={text: text}))
    written = format_review(contract).encode()
    assert parse_review(written, "") == contract
    with contextlib.suppress(InputError):
        parse_review(written + noise, "")


def test_a_code_range_can_be_added_to_a_draft_contract():
    table = f'[[code]]\nfile = "a"\noffset = 0\nlength = 1\nsha256 = "{WRONG.sha256}"\n'
    assert parse_review((format_review(PackageReview(package=WRONG)) + table).encode(), "").code[0].file == "a"


def test_from_a_download_to_verified_evidence(project):
    package(project.root, good_files())
    command = ("sdk", "inspect", "package.zip", "--target", "wave")
    origin = ("--source", "https://vendor.example/a", "--date", "2026-01-31", "--http", "ETag: 7")
    first = project.npuseal(
        *command, *origin, "--draft-contract", "c.toml", status=3, env={"FORCE_COLOR": "1", "TERM": "xterm"}
    )
    assert "inspecting" in first.stderr
    assert "already exists" in project.npuseal(*command, "--draft-contract", "c.toml", status=2).stderr
    project.edit("c.toml", ' = ""', ' = "as the manual says"')
    printed = project.npuseal(*command, "--contract", "c.toml", "--out", "e.json", "--json").stdout
    data = (project / "e.json").read_bytes()
    assert canonical(fields := json.loads(printed)) == data
    assert (fields["format"], fields["source"]["http"]) == (1, {"etag": "7"})
    assert fields["contract_sha256"] == sha256((project / "c.toml").read_bytes())
    assert b"package.zip" not in data
    assert str(project.root).encode() not in data

    verify = ("sdk", "verify", "e.json", "package.zip", "--contract", "c.toml")
    assert "agrees" in project.npuseal(*verify).stdout
    project.edit("e.json", "6.4.22:1000001", "6.4.23:1000001")
    assert "differs in: gates, inventory" in project.npuseal(*verify, status=1).stderr
    project.write("package.zip", zipped({"../a": b""}))
    assert "archive integrity" in project.npuseal(*command, status=1).stderr


def test_evidence_must_be_canonical_and_coherent(tmp_path):
    evidence = inspected(tmp_path)
    assert parse_evidence(canonical(evidence), "") == evidence
    with pytest.raises(RefusedError, match="canonical"):
        parse_evidence(canonical(evidence) + b"\n", "")
    passed = (*evidence.gates[:-1], evidence.gates[-1].model_copy(update={"status": "pass"}))
    for changes in ({"verdict": "qualified"}, {"profile": None}, {"verdict": "qualified", "gates": passed}):
        with pytest.raises(InputError, match="expected"):
            parse_evidence(canonical(evidence.model_copy(update=changes)), "")
