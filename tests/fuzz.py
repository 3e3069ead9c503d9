"""./run python tests/fuzz.py nbg|bundle|elf|archive [SECONDS]: fuzz one reader. docs/measurements.md has the method.

An input's first byte picks a shape: a way to make a file of the other bytes, with its checksums put right.
The corpus, and one input for each distinct finding, are kept in build/fuzz/READER.
"""
# ruff: noqa: BLE001, SLF001, T201

import bz2
import contextlib
import dataclasses
import functools
import json
import lzma
import os
import random
import resource
import signal
import struct
import sys
import tarfile
import time
import traceback
import zipfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).with_name("support")))

with atheris.instrument_imports(include=["npuseal"]):
    import vendor_packages as vendor
    from binaries import NATIVE, compiled
    from bundles import DEFAULTS, resealed
    from nbg_files import VERSIONS, TensorSpec, build_nbg
    from npuseal import nbg, policy
    from npuseal.bundle import archive as plain_tar
    from npuseal.bundle import verify as verifier
    from npuseal.bundle.manifest import Manifest
    from npuseal.bundle.seal import checksums, open_bundle
    from npuseal.errors import NpusealError
    from npuseal.frontends.contract import contract_text
    from npuseal.nbg.checksums import _crc_offset, mismatches
    from npuseal.nbg.container import read_container
    from npuseal.nbg.layout import Type
    from npuseal.policy.elf import parse_elf
    from npuseal.schema import canonical, sha256
    from npuseal.sdk.inspection import draft_review, inspect
    from npuseal.sdk.report import format_report
    from npuseal.sdk.review import format_review
    from projects import REPOSITORY, Folder

MAX_MEMORY = 2 << 30  # of address space
MAX_CPU_SECONDS = 20  # for one input
ODD_VALUES = [None, True, 0, -1, 1, 2**31, 2**53 - 1, 10**400, 0.5, 1e-300, 1e300, "", "\0", "\ud800", [], [[]], {}]


def with_crcs(data):
    data = bytearray(data)
    with contextlib.suppress(NpusealError):
        file = read_container(memoryview(data))
        wrong = {what: actual for what, _, actual in mismatches(file)}
        for index, (kind, crc) in enumerate(list(file.records(Type.CHECKSUMS, "II"))):
            struct.pack_into("<I", file.content(Type.CHECKSUMS), 8 * index + 4, wrong.get(f"section {kind}", crc))
        for _, _, actual in mismatches(file):
            struct.pack_into("<I", data, _crc_offset(file), actual)
    return bytes(data)


def with_tar_checksums(data):
    data = bytearray(data)
    for start in range(0, len(data) - 511, 512):
        if data[start + 257 : start + 262] == b"ustar":
            data[start + 148 : start + 156] = b" " * 8
            data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
    return bytes(data)


def erf_mask(folder):
    project = Folder.create(folder / "project")
    project.scons("graph=erf_mask")
    return project.bundle().read_bytes()


def nbg_reader(_folder):
    def read(data):
        contract_text(data, "a.nb")
        assert sum(region.size for region in nbg.parse(data, "a.nb").regions) == len(data)

    tensors = (TensorSpec(dtype="uint8", scale=0.5, zero_point=3), TensorSpec(dtype="int16", fixed_point_pos=7))
    seeds = [build_nbg(version=version, inputs=inputs) for version in VERSIONS for inputs in (tensors, tensors[:1])]
    return read, [(bytes, seeds), (with_crcs, seeds)]


def bundle_reader(folder):
    data = erf_mask(folder)
    members = {name: bytes(content) for name, content in open_bundle(data, "b.tar").members.items()}
    sim, policy_named = DEFAULTS.target("sim"), functools.cache(DEFAULTS.policy)
    # Nearly all of the time would go on the three programs. They never change here, so each is read once.
    parsed = functools.cache(lambda content: parse_elf(content, "a.out"))
    verifier.parse_elf = lambda content, _: parsed(bytes(content))
    check, reports = policy.check, {}

    def check_once(rules, subject):
        if (
            key := (rules.name, subject.graph.model_dump_json(exclude={"weights"}), sha256(subject.nbg))
        ) not in reports:
            reports[key] = check(rules, subject)
        return reports[key]

    policy.check = check_once

    def read(file):
        verifier.verify(open_bundle(file, "b.tar"), sim, policy_named)

    def as_member(name, content):
        return resealed(data, {name: with_crcs(content) if name == "graph.nb" else content})

    def as_manifest(content):
        changed = members | {"manifest.json": content}
        with contextlib.suppress(ValueError, KeyError):
            changed["SHA256SUMS"] = checksums(Manifest.model_validate_json(content), content)
        return b"".join(plain_tar.pack(changed))

    small = [name for name in members if name.endswith((".json", ".nb", ".bin")) and name != "manifest.json"]
    shapes = [(functools.partial(as_member, name), [members[name]]) for name in small]
    tiny = b"".join(plain_tar.pack({name: members[name] for name in ("manifest.json", "SHA256SUMS")}))
    return read, [*shapes, (as_manifest, [members["manifest.json"]]), (with_tar_checksums, [tiny])]


def elf_reader(folder):
    bundle, sim = open_bundle(erf_mask(folder), "b.tar"), DEFAULTS.target("sim")
    policies = [DEFAULTS.policy(name) for name in ("hardening", "compile", "run", "library", "no-npu")]
    rules = {rule.id: rule for each in policies for rule in each.rules}
    everything = dataclasses.replace(policies[0], rules=tuple(rules.values()))

    def read(data):
        subject = policy.Subject(parse_elf(data, "a.out"), sim, bundle.graph, bundle.member("graph.nb"))
        canonical(policy.check(everything, subject))

    packed = "-Wl,-z,max-page-size=16,-z,common-page-size=16,-z,noseparate-code"  # no padding to waste mutations on
    flags = ("", "-s", "-shared -Wl,--default-symver", "-Wl,--hash-style=sysv,-rpath,/a,-z,lazy")
    seeds = [compiled(f"{packed} {each}") for each in flags] + [compiled(packed, compiler=NATIVE)]
    return read, [(bytes, [*seeds, bytes(bundle.member("bin/compile"))])]


def archive_reader(folder):
    zipfile.ZipExtFile._update_crc = lambda *_: None  # it would refuse every changed member
    path, tar, zipped = folder / "package", vendor.tar, vendor.zipped

    def read(data):
        path.write_bytes(data)
        evidence = inspect(path, vendor.WAVE)
        canonical(evidence)
        format_report(evidence, path.name).encode()
        format_review(draft_review(evidence, vendor.WAVE)).encode()

    def short(data):
        return data.rstrip(b"\0") + bytes(1536)

    def image_with(name, content):
        return tar(image | {name: content})

    def configured(content):
        return tar(vendor.oci_files(layer, config=content))

    files = {"a-1.dist-info/METADATA": b"", "VivanteIDE5.8/chip.config": vendor.profile(), f"{'é' * 60}/LICENSE": b"a"}
    links = (vendor.entry("s", tarfile.SYMTYPE, "d/../t"), vendor.entry("h", tarfile.LNKTYPE, "s"))
    layer = tar({"a": b"a"}, vendor.entry("d", tarfile.DIRTYPE), *links)
    image = vendor.oci_files(layer) | vendor.saved_files(layer)
    tars = [tar(files), tar(files, dialect=tarfile.GNU_FORMAT), layer, tar(image), tar({"a.zip": zipped(files)})]
    zips = [zipped(files), zipped(files, zipfile.ZIP_STORED), zipped({"a.tgz": vendor.gzipped(layer)})]
    return read, [
        (bytes, [*zips, *(pack(layer) for pack in (vendor.gzipped, bz2.compress, lzma.compress))]),
        (lambda data: vendor.gzipped(with_tar_checksums(data)), list(map(short, tars))),
        (lambda data: tar({"inner": data}), zips),
        (lambda data: tar(vendor.good_files() | {"lib/libGAL.so": data}), [vendor.driver()]),
        (lambda data: tar({"chip.config": data}), [vendor.profile()]),
        (configured, [vendor.image_config([layer])]),
        *((functools.partial(image_with, name), [image[name]]) for name in ("index.json", "manifest.json")),
    ]


def mutate(data, max_size, seed):
    """Most changes to the bytes of JSON only break its syntax, so change one of its values as often."""
    dice = random.Random(seed)
    if data[1:2] in {b"{", b"["} and dice.random() < 0.7:
        with contextlib.suppress(ValueError, IndexError, RecursionError):
            document = json.loads(data[1:])
            (parent, key), (other, its_key) = dice.choices(list(places(document)), k=2)
            parent[key] = dice.choice([dice.choice(ODD_VALUES), json.loads(json.dumps(other[its_key]))])
            if dice.random() < 0.1:
                del parent[key]
            text = json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
            return (data[:1] + text + data[len(data.rstrip()) :])[:max_size]
    if len(data) > 64 and dice.random() < 0.6:  # in place, so that the offsets in the file stay true
        start = dice.randrange(1, len(data) - 16)
        return data[:start] + atheris.Mutate(data[start : start + 16], 16).ljust(16, b"\0") + data[start + 16 :]
    return atheris.Mutate(data, max_size)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


class HangError(BaseException):
    """Not an Exception, so that no reader can catch it."""


def hang(*_):
    raise HangError


def main(name, seconds="600"):
    folder = REPOSITORY / "build/fuzz" / name
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    read, shapes = READERS[name](folder)
    for index, (_, seeds) in enumerate(shapes):
        for seed in seeds:
            (folder / "corpus" / f"{index}-{sha256(seed)}").write_bytes(bytes([index]) + seed)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    signal.signal(signal.SIGVTALRM, hang)
    findings, counts, end = set(), {"accepted": 0, "refused": 0, "failed": 0}, time.monotonic() + float(seconds)

    def attempt(data):
        signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)
        file = data
        try:
            file = shapes[data[0] % len(shapes)][0](data[1:]) if data else b""
            read(file)
            counts["accepted"] += 1
        except NpusealError:
            counts["refused"] += 1
        except (Exception, HangError) as error:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            counts["failed"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            last = ([frame for frame in frames if "site_scons" in frame.filename] or frames)[-1]
            if (finding := f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}") not in findings:
                findings.add(finding)
                (folder / finding).write_bytes(file)
                print(f"finding: {folder / finding}\n{traceback.format_exc()[-3000:]}", flush=True)
        if time.monotonic() > end:  # libFuzzer never returns
            print(f"{name}: {sum(counts.values()):,} executions {counts}, findings: {sorted(findings)}", flush=True)
            os._exit(bool(findings))

    options = [f"-artifact_prefix={folder}/", "-timeout=120", "-len_control=0"]
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *options], attempt, custom_mutator=mutate)
    atheris.Fuzz()


READERS = {"nbg": nbg_reader, "bundle": bundle_reader, "elf": elf_reader, "archive": archive_reader}

if __name__ == "__main__":
    if len(sys.argv) not in {2, 3} or sys.argv[1] not in READERS:
        sys.exit(__doc__)
    main(*sys.argv[1:])
