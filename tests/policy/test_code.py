"""The rules that read machine code: really compiled variants of the real programs, and byte patches to them."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bundles import DEFAULTS
from graphs import ERF_MASK, graph_from
from npuseal.backend import table
from npuseal.backend.kernels import kernel_named
from npuseal.backend.native.programs import SOURCES
from npuseal.policy import Subject, check
from npuseal.policy.elf import parse_elf

SIM, GRAPH = DEFAULTS.target("sim"), graph_from()
POLICIES = {name: DEFAULTS.policy(name) for name in ("compile", "run")}
PARTS = {
    "compile": ["compile", "process", "vx", kernel_named("Erf")],
    "run": ["run", "process", "npu", "state", "sha256", "vx"],
}
AT_START = "\n__attribute__((constructor)) static void extra() { %s }\n"
WITH_TIM_VX = '\n#include "kernel.h"\n#include "tim/vx/ops/nbg.h"\nusing namespace npuseal;'


def failures(binary, policy="compile", graph=GRAPH, nbg=None):
    """By rule: its status, then its findings."""
    report = check(POLICIES[policy], Subject(parse_elf(binary, "b"), SIM, graph, nbg))
    failed = (result for result in report.results if result.failed)
    return {each.rule: f"{each.status}: {'; '.join(f.describe() for f in each.findings)}" for each in failed}


@pytest.fixture(scope="module")
def good(built):
    return {name: (built / f"build/sim/erf_mask/bin/{name}").read_bytes() for name in PARTS}


@pytest.fixture(scope="module")
def variant(built, context):
    def build(program="compile", *, append="", edit=None, flags=()):
        """`edit` is (part, old, new); the part "graph" is the generated file."""
        source, parts = (built / f"build/sim/erf_mask/src/{program}.cc").read_text(), list(PARTS[program])
        if edit:
            part, old, new = edit
            if part != "graph":
                parts.remove(part)
                source += (SOURCES / f"{part}.cc").read_text()
            assert old in source
            source = source.replace(old, new)
        return context.programs(SIM).link((source + append).encode(), b"", parts, ["-pie", *flags]).binary

    return build


@pytest.mark.parametrize("program", PARTS)
def test_the_twins_pass_even_when_stripped(variant, program):
    stripped = variant(program, flags=["-Wl,--strip-all"])
    assert parse_elf(stripped, "b").functions == {}
    assert failures(stripped, program) == {}


@pytest.mark.parametrize(
    ("rule", "change", "message"),
    [
        ("no-system-calls", {"append": AT_START % 'asm("svc #0");'}, "in _ZL5extrav: svc #0"),
        ("call-sites", {"append": '#include "vx.h"' + AT_START % "npuseal::vx::run(0);"}, "0 call sites of Graph::Run"),
        ("call-sites", {"append": '#include "vx.h"' + AT_START % "npuseal::vx::prepare(0);"}, "of Graph::Compile,"),
        ("call-sites", {"edit": ("compile", "!vx::measure_nbg(&room) || ", "(room = getppid()) && ")}, "found 1"),
        ("watchdog", {"edit": ("process", "table().watchdog_seconds", "0")}, "no reachable code sets an alarm"),
        ("watchdog", {"edit": ("process", "table().watchdog_seconds", "getppid()")}, "undecided"),
        ("parent-death-signal", {"edit": ("compile", "die_with_parent();", "")}, "no reachable code calls prctl"),
        ("parent-death-signal", {"edit": ("process", "PDEATHSIG, SIGKILL", "PDEATHSIG, 0")}, "this is not prctl"),
        ("arguments", {"edit": ("compile", '"--a2") == 0', '"--run") == 0')}, "accepts the argument '--run'"),
        ("arguments", {"edit": ("compile", '"--a2") == 0', "arguments[0]) == 0")}, "undecided"),
        ("paths", {"edit": ("compile", 'ROOT "/a2/graph.nb"', '"/data/graph.nb"')}, "open is given '/data/graph.nb'"),
        ("paths", {"edit": ("compile", '"/a2/graph.nb"', '"/../graph.nb"')}, "npuseal-compile/../graph.nb"),
        ("paths", {"edit": ("compile", 'ROOT "/a2/graph.nb"', "arguments[0]")}, "not constant"),
        ("paths", {"append": "#include <sys/stat.h>\nauto* volatile p = mkdir;" + AT_START % "p = p;"}, "is taken"),
        ("operations", {"edit": ("graph", "add_Erf(0);", "add_Erf(0); add_Erf(0);")}, "1 Erf operations, found more"),
        (
            "operations",
            {"edit": ("graph", "add_Erf(0);", "for (volatile int i = 1; i; i = i - 1) add_Erf(0);")},
            "more",
        ),
        ("operations", {"edit": ("graph", "add_Erf(0);", "")}, "expected 1 Erf operations, found none"),
        ("operations", {"edit": ("graph", ", 0, 1,\n    },", ", 1, 0,\n    },")}, "tensors or arguments"),
        (
            "operations",
            {"append": WITH_TIM_VX + AT_START % 'Slot s; vx::construct<tim::vx::ops::NBG>(0, s, +"", 1ul, 1ul);'},
            "expected 0 NBG operations",
        ),
        ("tensors", {"edit": ("graph", "{1, 0, 1, 481,", "{1, 1, 1, 481,")}, "'y': type: expected 0, found 1"),
        ("tensors", {"edit": ("graph", "{0, 0, 1, 481,", "{0, 0, 1, 480,")}, "'x': size 0: expected 481, found 480"),
        ("tensors", {"edit": ("graph", "1, 1, 128,", "1, 1, 127,")}, "'y': zero point: expected 128, found 127"),
        ("constants", {"edit": ("graph", ".quad 0", ".quad 1, 0")}, "expected 0 bytes of constants, found 1"),
    ],
)
def test_a_variant_fails_one_rule_alone(variant, rule, change, message):
    found = failures(variant(**change))
    assert list(found) == [rule], found
    assert message in found[rule]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"append": "void (*volatile hook)();" + AT_START % "hook();"}, "nothing shows where this branch goes"),
        # A Graph that does not come straight from its slot, and a method that the target does not list.
        ({"append": WITH_TIM_VX + AT_START % "vx::graph(0).Run();"}, "nothing shows where"),
        ({"edit": ("vx", ".CompileToBinary(nullptr, size)", ".OpVector().size() + *size")}, "nothing shows where"),
        (
            {"edit": ("vx", "  new_graph(instance);", "  new_graph(instance); *tensor_slots = *graph_slots;")},
            "changes a TIM-VX",
        ),
        ({"edit": ("vx", "  new_graph(", "  graph_slots[63] = *tensor_slots; new_graph(")}, "changes a TIM-VX"),
        ({"edit": ("vx", "new (&graph_slots[instance])", "new (&tensor_slots[0])")}, "nothing shows where"),
        ({"append": AT_START % 'asm volatile("ldr x30, [x0]; ret");'}, "ret"),
        ({"append": AT_START % 'asm volatile("b . + 0x40000");'}, "control leaves the code"),
        ({"flags": ["-Wl,-z,noseparate-code"]}, "-z separate-code"),
    ],
)
def test_what_cannot_be_followed_is_undecided_and_so_are_the_call_sites(variant, change, message):
    found = failures(variant(**change))
    assert found["indirect-branches"].startswith("undecided"), found
    assert message in found["indirect-branches"]
    assert found["call-sites"].startswith("undecided")


def test_a_runner_cannot_compile_or_write(variant):
    compiles = variant("run", append='#include "vx.h"' + AT_START % "size_t n; npuseal::vx::measure_nbg(&n);")
    assert list(failures(compiles, "run")) == ["call-sites"]
    assert "not constant" in failures(variant("run", edit=("npu", "O_RDONLY", "O_RDWR")), "run")["paths"]


def test_each_program_fails_the_others_policy(good):
    assert {"call-sites", "operations", "arguments"} <= set(failures(good["run"], "compile"))
    assert {"call-sites", "operations", "nbg-pin", "paths"} <= set(failures(good["compile"], "run"))


def test_a_runner_is_held_to_its_nbg(good, built):
    nbg = (built / "build/sim/erf_mask/graph.nb").read_bytes()
    assert failures(good["run"], "run", nbg=nbg) == {}
    assert list(failures(good["run"], "run", nbg=nbg[::-1])) == ["nbg-pin"]


def test_a_table_that_no_code_reads_proves_nothing(variant):
    unread = variant("run", edit=("npu", "pin.", "Pin{}."), flags=["-Wl,--undefined=_ZN7npuseal3pinE"])
    assert "no code reads the NBG pin" in failures(unread, "run")["nbg-pin"]


def test_without_a_graph_its_rules_are_undecided(good):
    assert set(failures(good["compile"], graph=None)) == {"operations", "tensors", "constants"}


def test_the_binarys_own_description_is_not_evidence(good):
    lying = good["compile"].replace(b"uint8[481]", b"uint8[257]")
    assert lying != good["compile"]
    assert failures(lying) == {}
    assert list(failures(lying, graph=graph_from(ERF_MASK, bins="257"))) == ["tensors"]


class Patcher:
    def __init__(self, binary):
        self.binary = bytearray(binary)
        self.code = Subject(parse_elf(binary, "b"), SIM).code

    def last_before(self, call, text):
        """The nearest instruction before the first call of that name that holds the text."""
        listing, address = self.code.flow.listing, self.code.calls_to(call)[0].instruction.address
        return next(at for at in range(address, 0, -4) if text in str(listing.instructions[at]))

    def change(self, address, change):
        segment = next(each for each in self.code.elf.segments_of("PT_LOAD") if each.holds(address))
        offset = segment.offset + address - segment.address
        struct.pack_into("<I", self.binary, offset, change(*struct.unpack_from("<I", self.binary, offset)))
        return bytes(self.binary)


def test_a_vtable_offset_turned_from_compile_to_binary_to_run(good):
    patcher = Patcher(good["compile"])
    load = patcher.last_before("Graph::CompileToBinary", "#0x40]")
    found = failures(patcher.change(load, lambda word: word + (1 << 10)))
    assert list(found) == ["call-sites"]
    assert "expected 0 call sites of Graph::Run, found 1 (at 0x" in found["call-sites"]


def test_a_third_call_site(good):
    patcher = Patcher(good["compile"])
    load = patcher.last_before("Graph::CreateTensor", "#0x18]")
    found = failures(patcher.change(load, lambda word: word + (5 << 10)))
    assert "expected 2 call sites of Graph::CompileToBinary, found 3" in found["call-sites"]


def test_an_instruction_replaced_by_svc(good):
    patcher = Patcher(good["compile"])
    found = failures(patcher.change(patcher.last_before("close", "bl "), lambda word: 0xD4000001))
    assert list(found) == ["no-system-calls"]


def test_a_scale_changed_by_one_bit(good):
    start = good["compile"].index(table.GRAPH_MAGIC)
    patched = good["compile"][:start] + good["compile"][start:].replace(b"\0\0\0\x3d", b"\1\0\0\x3d", 1)
    found = failures(patched)
    assert list(found) == ["tensors"]
    assert "'x': scale: expected 0.03125 (0x3d000000), found 0.0312500037 (0x3d000001)" in found["tensors"]


def test_an_executable_stack(good):
    header = struct.pack("<II", 0x6474E551, 6)
    assert list(failures(good["compile"].replace(header, struct.pack("<II", 0x6474E551, 7)))) == ["nx"]


@settings(max_examples=30)
@given(st.data())
def test_any_changed_instruction_gives_a_verdict(good, draws):
    patcher = Patcher(good["compile"])
    address = draws.draw(st.sampled_from(sorted(patcher.code.flow.live)))
    word = draws.draw(st.integers(0, 2**32 - 1))
    found = failures(patcher.change(address, lambda old: old ^ word))
    assert all(text.startswith(("fail: ", "undecided: ")) for text in found.values())


def test_x86_system_calls_are_found_and_lookalikes_are_not(context):
    def verdict(body):
        source = b'int main() { asm volatile(%b ::: "eax"); }' % body
        binary = context.simulator_files.native.build(["-Wl,-z,separate-code", "a.c"], {"a.c": source}, driver="gcc")
        return failures(binary).get("no-system-calls", "pass")

    assert "in main: syscall" in verdict(b'"syscall"')
    assert verdict(b'"mov $0x050f, %%eax"') == "pass"
