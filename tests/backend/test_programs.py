"""bin/compile and bin/run themselves, on the virtual device."""

import hashlib
import json
import struct
import subprocess

import pytest

from bundles import DEFAULTS, flipped
from npuseal.backend import table
from npuseal.backend.native.programs import SOURCES
from npuseal.backend.native.render import c_string
from npuseal.devices.device import Task
from npuseal.errors import BlockedError, RefusedError
from npuseal.execution.vendor import LoggingDevice, compile_task, compile_twice, lines_that_matter
from npuseal.policy.elf import parse_elf
from npuseal.sandbox import Limits, Outcome
from npuseal.tools import Tool, require

LIMITS = Limits(wall_seconds=60)


@pytest.fixture(scope="module")
def files(built):
    return {name: (built / "build/sim/erf_mask" / name).read_bytes() for name in ("bin/compile", "bin/run", "graph.nb")}


@pytest.fixture(scope="module")
def device(context):
    return context.device(DEFAULTS.target("sim"))


def test_compile_describes_itself(device, files):
    outcome = device.execute(Task(files, ["bin/compile", "--describe"], LIMITS))
    assert json.loads(outcome.stdout)["operations"] == ["Erf"]


@pytest.mark.parametrize(
    "command", [["bin/compile"], ["bin/compile", "--a3"], ["bin/compile", "--a1", "x"], ["bin/run", "graph.nb"]]
)
def test_other_arguments_are_refused(device, files, command):
    outcome = device.execute(Task(files, command, LIMITS, fetch=True))
    assert (outcome.status, outcome.files) == (2, {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda nbg: flipped(nbg, 5000), b"its SHA-256 differs"),
        (lambda nbg: nbg[:-1], b"its size differs"),
        (lambda nbg: nbg + b"\0", b"its size differs"),
    ],
)
def test_the_runner_refuses_any_other_nbg(device, files, change, message):
    outcome = device.execute(Task(files | {"graph.nb": change(files["graph.nb"])}, ["bin/run", "qualify"], LIMITS))
    assert (outcome.status, outcome.stdout) == (1, b"")
    assert message in outcome.stderr


def test_the_runner_refuses_half_a_frame(device, files):
    outcome = device.execute(Task(files, ["bin/run", "qualify"], LIMITS, bytes(700)))
    assert (outcome.status, len(outcome.stdout)) == (1, 481)
    assert b"middle of a frame" in outcome.stderr


def test_a_canary_catches_an_overrun(device, files):
    runner = bytearray(files["bin/run"])
    header_size, fields = 32, table.LAYOUTS[table.NEWEST_LAYOUT].tensor_fields
    output_row = runner.index(table.GRAPH_MAGIC) + header_size + 4 * len(fields)
    struct.pack_into("<I", runner, output_row + 4 * fields.index("bytes"), 480)
    outcome = device.execute(Task(files | {"bin/run": runner}, ["bin/run", "qualify"], LIMITS, bytes(481)))
    assert (outcome.status, outcome.stdout) == (1, b"")
    assert b"a canary changed" in outcome.stderr


def test_our_sha256_equals_hashlib_at_every_padding_length(context, tmp_path):
    main = b"""#include <cstdio>
    #include "src/sha256.h"
    int main() { char zeros[200] = {}; uint8_t d[32];
      for (int n = 0; n < 200; ++n) { npuseal::sha256(zeros, n, d); fwrite(d, 1, 32, stdout); } }"""
    program = tmp_path / "hash"
    program.write_bytes(context.simulator_files.native.build(["m.cc", "src/sha256.cc"], {"m.cc": main, "src": SOURCES}))
    program.chmod(0o755)
    assert subprocess.check_output([program]) == b"".join(hashlib.sha256(bytes(n)).digest() for n in range(200))


def test_the_interface_library_offers_only_what_the_vendors_library_does(context):
    def exports(path):
        symbols = parse_elf(path.read_bytes(), path.name).symbols
        return {each.name for each in symbols if each.is_defined and each.name.startswith("_ZN3tim")}

    ours = exports(context.simulator_files.interface.library)
    assert "_ZN3tim2vx3ops3ErfC1EPNS0_5GraphE" in ours
    assert ours <= exports(require(Tool.TIM_VX_SDK) / "lib/libtim-vx.so")


def test_text_stays_text_in_cpp():
    assert c_string('a"\n??/\\é') == r'"a\042\012\077\077\057\134\303\251"'


class Scripted:
    """Stands in for a device that misbehaves in ways that the simulator cannot be made to."""

    origin, description, is_exclusive = "device", "a scripted device", True

    def __init__(self, *results):
        self.results = list(results)

    def execute(self, task):
        return Outcome(
            0, b"", b"", {f"/tmp/npuseal-compile/{name}": data for name, data in self.results.pop(0).items()}
        )


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([{"a1/graph.nb": b"1"}, {"a2/graph.nb": b"2"}], "gave different NBGs"),
        ([{}], r"expected it to write .*a1/graph.nb alone, found \[\]"),
        ([{"a1/graph.nb": b"1", "a1/stray": b""}], "stray"),
    ],
)
def test_status_zero_alone_proves_nothing(tmp_path, results, message):
    with pytest.raises(RefusedError, match=message):
        compile_twice(LoggingDevice(Scripted(*results), tmp_path), compile_task(b"", LIMITS))


def test_a_simulator_without_memory_blames_no_node(tmp_path):
    device = Scripted()
    device.origin, device.execute = "simulator", lambda _: Outcome(1, b"Failed to allocate enough memory", b"", {})
    with pytest.raises(BlockedError, match="ran out of its emulated memory"):
        compile_twice(LoggingDevice(device, tmp_path), compile_task(b"", LIMITS))


def test_the_vendors_first_complaint_is_shown():
    log = b"WARN: noise\nE [/a/long/path/op.c:check:4]type not support\x1b\nnoise\nnpuseal: refused\n"
    assert lines_that_matter(log) == ["E [op.c:check:4]type not support", "npuseal: refused"]
