"""The policies of runtime=openvx and runtime=viplite, on really compiled variants of the runner and the library."""

import pytest

from bundles import DEFAULTS
from graphs import graph_from
from npuseal.backend.native.programs import SOURCES, ProgramBuilder
from npuseal.policy import Subject, check
from npuseal.policy.elf import parse_elf
from npuseal.targets.runtimes import RUNTIMES

SIM, GRAPH, NBG = DEFAULTS.target("sim"), graph_from(), b"only its hash matters"
KINDS = ("run", "library")
RUN = "bool run(uint32_t instance) {"
KIND = '"vx_vivante_pointer"'


@pytest.fixture(scope="module")
def failures(context):
    def build(kind, old="", new="", name="libOpenVX.so.1", runtime="openvx"):
        """By rule, the status and findings of a binary with one edit to the runtime's file."""
        text, files = (SOURCES / f"{runtime}.cc").read_text(), context.simulator_files
        assert old in text

        class Edited(ProgramBuilder):
            def fixed_object(self, part):
                if part != runtime:
                    return super().fixed_object(part)
                return self._compile_once("edited", text.replace(old, new).encode(), "-c")

        builder = Edited(files.cross, files.interface, SIM, RUNTIMES[runtime], files.root / "lib64" / name)
        binary = (builder.runner if kind == "run" else builder.library)(GRAPH, NBG).binary
        report = check(DEFAULTS.policy(f"{kind}-{runtime}"), Subject(parse_elf(binary, "b"), SIM, GRAPH, NBG))
        failed = (result for result in report.results if result.failed)
        return {each.rule: f"{each.status}: {'; '.join(f.describe() for f in each.findings)}" for each in failed}

    return build


@pytest.mark.parametrize(("kind", "name"), [("run", "libOpenVX.so"), ("library", "libOpenVX.so.1")])
def test_the_real_ones_pass(failures, kind, name):
    assert failures(kind, name=name) == {}


def weak(function):
    """The interface library lacks it, so only a weak reference links."""
    return f'extern "C" __attribute__((weak, visibility("default"))) void {function}();\n{RUN} {function}();'


@pytest.mark.parametrize(
    ("rule", "old", "new", "message"),
    [
        ("nbg-import", KIND, '"vx_vivante_file"', "fail: it imports a kernel of the kind 'vx_vivante_file'"),
        ("nbg-import", KIND, "nbg", "undecided: the kind of this import is not constant"),
        ("allowed-imports", RUN, weak("vxGenerateNBG"), "it imports vxGenerateNBG"),
        ("call-sites", RUN, f"{RUN} vxProcessGraph(nullptr);", "1 call sites of vxProcessGraph, found 2"),
        ("call-sites", RUN, f"{RUN} vxVerifyGraph(nullptr);", "1 call sites of vxVerifyGraph, found 2"),
        ("operations", RUN, f"{RUN} vxCreateGenericNode(nullptr, nullptr);", "1 NBG operations, found more"),
        ("no-system-calls", RUN, f'{RUN} asm("svc #0");', "svc #0"),
    ],
    ids=["file", "unknown-kind", "compiles", "runs-twice", "verifies-twice", "second-node", "svc"],
)
def test_one_edit_fails_one_rule(failures, rule, old, new, message):
    found = failures("library", old, new)
    assert list(found) == [rule]
    assert message in found[rule]


@pytest.mark.parametrize(
    ("rule", "old", "new", "message"),
    [
        ("nbg-import", "pin.size, kFromMemory", "pin.size, 1", "fail: it imports a kernel of the kind 1"),
        ("nbg-import", "pin.size, kFromMemory", "pin.size, *nbg", "undecided: the kind of this import is not constant"),
        ("call-sites", RUN, f"{RUN} vip_run_network(nullptr);", "1 call sites of vip_run_network, found 2"),
        ("allowed-imports", RUN, weak("vip_weak_dup_network"), "it imports vip_weak_dup_network"),
    ],
    ids=["file", "unknown-kind", "runs-twice", "other-call"],
)
def test_one_edit_of_viplites_file_fails_one_rule(failures, rule, old, new, message):
    found = failures("library", old, new, "libNBGlinker.so", "viplite")
    assert list(found) == [rule]
    assert message in found[rule]


def test_a_call_through_a_pointer_is_undecided(failures):
    found = failures("run", "return vxProcessGraph(", "auto volatile call = vxProcessGraph; return call(")
    assert found["indirect-branches"].startswith("undecided")
    assert "the address of vxProcessGraph is taken" in found["call-sites"]


def test_a_tim_vx_runner_fails_for_what_it_has_and_what_it_lacks(context):
    binary = context.programs(SIM).runner(GRAPH, NBG).binary
    report = check(DEFAULTS.policy("run-openvx"), Subject(parse_elf(binary, "b"), SIM, GRAPH, NBG))
    failed = {result.rule for result in report.results if result.failed}
    assert failed == {"forbidden-libraries", "forbidden-imports", "call-sites", "nbg-import"}


def test_the_two_policies_add_the_same():
    run, library = (DEFAULTS.policy_files(f"{kind}-openvx")[0].read_text() for kind in KINDS)
    assert run.partition("[rules")[2] == library.partition("[rules")[2]
