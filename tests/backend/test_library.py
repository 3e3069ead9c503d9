"""The application's library, called from C on the virtual device."""

import shutil
import sys
from collections import defaultdict

import numpy as np
import pytest

from bundles import DEFAULTS, flipped, verified
from npuseal.backend import table
from npuseal.backend.native.programs import SOURCES, ProgramBuilder, library_header
from npuseal.devices.device import Task
from npuseal.frontends.yaml.load import load_graph
from npuseal.graph.oracle import Oracle
from npuseal.policy import Subject, check
from npuseal.policy.elf import parse_elf
from npuseal.sandbox import Limits
from projects import REPOSITORY

SIM, GRAPH = DEFAULTS.target("sim"), load_graph(DEFAULTS, "erf_mask")
CPU, HYBRID, STRICT = "012"
FRAMES = (np.arange(481) + np.arange(5)[:, None]).astype(np.uint8)
RIGHT = [Oracle(GRAPH).stream(frame.tobytes()).hex() for frame in FRAMES]


@pytest.fixture(scope="module")
def members(built):
    return verified(built.bundle().read_bytes()).bundle.members


@pytest.fixture(scope="module")
def variant(context, members):
    """The library, with one edit to one of its fixed files."""

    def build(name, old, new):
        text = (SOURCES / f"{name}.cc").read_text()
        assert old in text

        class Edited(ProgramBuilder):
            def fixed_object(self, part):
                if part != name:
                    return super().fixed_object(part)
                return self._compile_once("edited", text.replace(old, new).encode(), "-c")

        return (
            Edited(context.simulator_files.cross, context.simulator_files.interface, SIM)
            .library(GRAPH, members["graph.nb"])
            .binary
        )

    return build


@pytest.fixture(scope="module")
def application(context, members):
    def run(*arguments, graph=GRAPH, library=None, nbg=members["graph.nb"]):
        """What it printed, by label."""
        name, prefix = f"libnpuseal_{graph.name}.so", f"npuseal_{graph.name}"
        library = library or context.programs(SIM).library(graph, members["graph.nb"]).binary
        flags = [
            *("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-I.", f"-DCALL(name)={prefix}_##name"),
            *(f"-D{size}={prefix.upper()}_{size}" for size in ("INPUT_BYTES", "OUTPUT_BYTES")),
            *("a.c", name, "-Wl,-rpath,/stage,--allow-shlib-undefined"),
        ]
        source = REPOSITORY / "tests/programs/application.c"
        inputs = {"a.c": source, "library.h": library_header(graph), name: library}
        files = {"a": context.simulator_files.cross.build(flags, inputs, driver="gcc"), name: library, "graph.nb": nbg}
        outcome = context.device(SIM).execute(Task(files, ["a", "/stage", *arguments], Limits(wall_seconds=60)))
        assert outcome.status == 0, outcome.stderr
        said = defaultdict(list)
        for label, _, text in (line.partition(": ") for line in outcome.stderr.decode().splitlines()):
            said[label].append(text)
        return said

    return run


@pytest.mark.parametrize(("mode", "counters"), [(CPU, "0 5 0 0"), (HYBRID, "5 0 0 1"), (STRICT, "5 0 0 1")])
def test_every_mode_gives_the_oracles_bytes_and_can_be_opened_again(application, mode, counters):
    said = application(mode)
    assert (said["frame"], said["counters"]) == (RIGHT * 2, [counters] * 2)
    assert (said["again"][0], said["closed"]) == ("this graph is already open", ["this graph is not open"])
    assert said["short"][0].startswith("expected one whole input frame")


@pytest.mark.parametrize(("mode", "frames", "counters"), [(HYBRID, 5, "2 3 0 1"), (STRICT, 2, "2 0 3 1")])
def test_one_failure_latches(application, variant, mode, frames, counters):
    call = "return graph(instance).Run();"
    said = application(mode, library=variant("vx", call, f"static int runs; if (++runs == 3) return false; {call}"))
    assert (said["frame"][:frames], said["counters"][0]) == (RIGHT[:frames], counters)
    assert said["failure"][0] == "the NPU failed to run the graph"


def test_another_nbg_never_reaches_the_driver(application, members):
    nbg = flipped(members["graph.nb"], 5000)
    said = application(HYBRID, nbg=nbg)
    assert (said["frame"], said["counters"][0]) == (RIGHT * 2, "0 5 0 0")
    assert "its SHA-256 differs" in application(STRICT, nbg=nbg)["open"][0]


def test_a_table_can_have_a_row_for_each_place(application):
    graph = load_graph(DEFAULTS, "affine_erf")
    assert "".join(application(CPU, graph=graph)["frame"][:5]) == Oracle(graph).stream(FRAMES.tobytes()).hex()


def test_a_graph_with_no_table_needs_a_callback(application):
    graph = load_graph(DEFAULTS, "mask_estimator")
    assert "need a callback" in application(HYBRID, graph=graph)["open"][0]
    assert application(CPU, "working", graph=graph)["frame"][0] == "07" * graph.frame_bytes(graph.outputs)
    assert application(CPU, "failing", graph=graph)["counters"][0] == "0 0 5 0"


def failures(binary, policy=None):
    report = check(policy or DEFAULTS.policy("library"), Subject(parse_elf(binary, "b"), SIM, GRAPH))
    return {result.rule for result in report.results if result.failed}


def test_it_exports_four_functions_and_nothing_else(members):
    symbols = parse_elf(members["lib/libnpuseal_erf_mask.so"], "b").symbols
    assert {each.name for each in symbols if each.is_defined and each.name} == {
        f"npuseal_erf_mask_{name}" for name in ("open", "run", "counters", "close")
    }


def test_policy_refuses_a_watchdog_a_changed_table_and_a_callback_of_its_own(variant, members):
    good = members["lib/libnpuseal_erf_mask.so"]
    assert failures(good) == set()
    assert failures(flipped(good, bytes(good).index(table.WEIGHTS_MAGIC) + 100)) == {"cpu-table"}
    assert failures(variant("npu", "Error run() {", "Error run() { alarm(5);")) == {"allowed-imports"}
    stolen = "callback = *static_cast<decltype(callback)*>(options->context);"
    assert "indirect-branches" in failures(variant("library", "callback = options->cpu;", stolen))
    assert "indirect-branches" in failures(good, DEFAULTS.policy("generated"))


def test_the_c_example_runs_from_a_published_image(built, project):
    shutil.copy(built.bundle(), project / "b.tar")
    for command in ("keygen --out k", "trust add k.pub", "approve b.tar --key k.key", "image new root"):
        project.npuseal(*command.split())
    project.npuseal("publish", "b.tar", "--image", "root")
    output = project.run(sys.executable, REPOSITORY / "examples/c/simulate.py", "root", "strict").stdout
    assert "erf(+1) = +0.844" in output
    assert "5 frames on the NPU, 0 on the CPU" in output


def test_an_unknown_mode_is_refused(application):
    assert application("3")["open"][0] == "expected options with a known mode"
