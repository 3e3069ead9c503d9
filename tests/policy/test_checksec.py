"""The hardening verdicts agree with Debian's checksec, apart from the cases that are explained here."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from binaries import CROSS, NATIVE, checked, compiled, statuses, without_section_headers

pytestmark = pytest.mark.skipif(not shutil.which("checksec"), reason="checksec is not installed")

PROGRAMS = ["bash", "cat", "cp", "date", "find", "grep", "gzip", "ls", "sed", "sort", "tar", "xargs"]
LIBRARIES = ["libz.so.1", "libm.so.6", "libgcc_s.so.1", "libtinfo.so.6"]
FLAGS = [
    *("", "-s", "-O0", "-shared", "-no-pie", "-fno-stack-protector", "-U_FORTIFY_SOURCE"),
    *("-Wl,-z,execstack", "-Wl,-z,norelro", "-Wl,-z,lazy"),
    *("-Wl,-rpath,/opt/lib,--disable-new-dtags", "-Wl,-rpath,/opt/lib,--enable-new-dtags"),
]


def disagreements(path):
    """Our status for each rule that one of the two tools passes and the other does not."""
    command = ["checksec", "--output=json", f"--file={path}"]
    (said,) = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout).values()
    passes = {
        "pie": said["pie"] in {"yes", "dso"},
        "nx": said["nx"] == "yes",
        "relro": said["relro"] == "full",
        "stack-protector": said["canary"] == "yes",
        "fortify": said["fortify_source"] == "yes",
        "no-rpath": said["rpath"] == said["runpath"] == "no",
    }
    ours = statuses(checked(path.read_bytes()))
    return {rule: ours[rule] for rule in passes if passes[rule] != (ours[rule] == "pass")}


def test_real_binaries_get_the_same_verdicts(tmp_path):
    paths = [Path(found).resolve() for found in map(shutil.which, PROGRAMS) if found]
    paths += [path.resolve() for name in LIBRARIES for path in Path("/usr/lib").glob(f"*-linux-gnu/{name}")]
    for compiler in (CROSS, NATIVE):
        for number, flags in enumerate(FLAGS):
            paths.append(tmp_path / f"{compiler.tool.name}-{number}")
            paths[-1].write_bytes(compiled(flags, "", compiler))
    assert len(paths) >= 30
    with ThreadPoolExecutor(4) as pool:
        found = dict(zip(paths, pool.map(disagreements, paths), strict=True))
    assert {path: rules for path, rules in found.items() if rules} == {}


@pytest.mark.parametrize(
    ("build", "ours"),
    [
        # checksec finds symbols through section headers, which the loader never reads.
        (lambda: without_section_headers(compiled()), {"stack-protector": "pass", "fortify": "pass"}),
        # It credits a static program with the C library's own canaries.
        (lambda: compiled("-static -fno-stack-protector"), {"stack-protector": "undecided"}),
        # It takes any name that ends in _chk for FORTIFY.
        (lambda: compiled("-shared -U_FORTIFY_SOURCE", "void parity_chk(void) {}"), {"fortify": "fail"}),
    ],
    ids=["no section headers", "static", "a name that ends in _chk"],
)
def test_where_checksec_is_wrong(tmp_path, build, ours):
    (tmp_path / "a.out").write_bytes(build())
    assert disagreements(tmp_path / "a.out") == ours
