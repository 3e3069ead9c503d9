"""The application's library, called from C on the virtual device."""

from collections import defaultdict

import numpy as np
import pytest

from bundles import DEFAULTS, flipped, verified
from npuseal.backend import table
from npuseal.backend.native.application import library_header
from npuseal.backend.native.programs import SOURCES, ProgramBuilder
from npuseal.devices.device import Task
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import Settings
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
        text = (SOURCES / f"{name}.cc").read_text().replace('#include "galcore.h"', (SOURCES / "galcore.h").read_text())
        text = text.replace("#pragma once", "")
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
    def run(*arguments, program="application", graph=GRAPH, library=None, nbg=members["graph.nb"]):
        """What it printed, by label."""
        name, prefix = f"libnpuseal_{graph.name}.so", f"npuseal_{graph.name}"
        if graph is GRAPH:
            library = library or bytes(members[f"lib/{name}"])
        library = library or context.programs(SIM).library(graph, members["graph.nb"]).binary
        flags = [
            *("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-I.", f"-DCALL(name)={prefix}_##name"),
            *(f"-D{size}={prefix.upper()}_{size}" for size in ("INPUT_BYTES", "OUTPUT_BYTES")),
            *("a.c", name, "-pthread", "-Wl,-rpath,/stage,--allow-shlib-undefined"),
        ]
        source = REPOSITORY / f"tests/programs/{program}.c"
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
    assert said["closed"] == ["this graph is not open"] * 2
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


def test_it_exports_its_functions_and_nothing_else(members):
    symbols = parse_elf(members["lib/libnpuseal_erf_mask.so"], "b").symbols
    assert {each.name for each in symbols if each.is_defined and each.name} == {
        f"npuseal_erf_mask_{name}" for name in ("create", "infer", "reset", "stats", "destroy", "message")
    }


def test_policy_refuses_a_watchdog_a_changed_table_and_a_callback_of_its_own(variant, members):
    good = members["lib/libnpuseal_erf_mask.so"]
    assert failures(good) == set()
    assert failures(flipped(good, bytes(good).index(table.WEIGHTS_MAGIC) + 100)) == {"cpu-table"}
    assert failures(variant("npu", "return vx::run(", "return alarm(5), vx::run(")) == {"allowed-imports"}
    stolen = "callbacks[index] = *static_cast<decltype(+callbacks)>(options->context);"
    assert "indirect-branches" in failures(variant("library", "callbacks[index] = options->cpu;", stolen))
    assert "indirect-branches" in failures(good, DEFAULTS.policy("generated"))


@pytest.mark.parametrize(
    ("old", "new", "rules"),
    [
        ('"/dev/graphics/galcore"', '"/dev/galcore2"', {"forbidden-strings", "paths"}),
        ('"/dev/galcore", O_RDWR', '"/dev/galcore", O_TRUNC | O_RDWR', {"paths"}),
        ("  handle.stats = {};", "  callbacks[63] = call_back_of(options->context);", {"indirect-branches"}),
    ],
)
def test_policy_allows_just_the_probe_and_the_applications_callbacks(variant, old, new, rules):
    found = failures(
        variant(
            "vx" if "/dev/" in old else "library",
            old,
            new.replace("call_back_of", "reinterpret_cast<decltype(+*callbacks)>"),
        )
    )
    assert rules <= found <= rules | {"call-sites"}


def test_a_bundle_of_format_1_may_not_probe(members):
    earlier = DEFAULTS.policy("library").for_format(1)
    found = failures(members["lib/libnpuseal_erf_mask.so"], earlier)
    assert found == {"allowed-imports", "forbidden-strings", "paths"}


def test_threads_with_a_handle_each_get_their_own_frames(application):
    said = application("threads", program="handles")
    assert said["thread"] == ["20 on the NPU, 0 wrong"] * 4


def test_on_openvx_it_is_the_same_library(application, members):
    library = ExecutionContext(Settings(runtime="openvx")).programs(SIM).library(GRAPH, members["graph.nb"]).binary
    assert application(STRICT, library=library) == application(STRICT)
    assert application("threads", program="handles", library=library)["thread"] == ["20 on the NPU, 0 wrong"] * 4
    assert application("leaks", program="handles", library=library)["grew"] == ["0 bytes, status 0"]


def test_a_handle_refuses_what_overlaps_and_they_run_out(application):
    said = application("misuse", program="handles")
    assert said["from the callback"] == ["7 7 7"]
    assert said["callbacks"] == ["0 22"]
    assert said["handles"] == [f"{table.INSTANCES}, then 20"]
    assert said["closed"] == ["5 5"]


def test_opening_leaks_nothing_even_if_the_driver_refuses(application, variant):
    assert application("leaks", program="handles")["grew"] == ["0 bytes, status 0"]
    refusing = variant("vx", "return graph(instance).Compile();", "return !graph(instance).Compile();")
    assert application("leaks", program="handles", library=refusing)["grew"] == ["0 bytes, status 63"]


@pytest.mark.parametrize(
    ("node", "status", "where"), [("missing", 60, "0 1"), ("denied", 61, "0 1"), ("present", 0, "1 0")]
)
def test_the_device_node_is_tried_before_the_driver_is(application, node, status, where):
    said = application(node, program="node")
    assert (said["strict"], said["hybrid"]) == ([str(status)], [f"0, frames {where}, failure {status}"])


@pytest.mark.parametrize(("node", "status", "where"), [("missing", 60, "0 1"), ("present", 0, "1 0")])
def test_and_so_is_viplites(application, members, node, status, where):
    library = ExecutionContext(Settings(runtime="viplite")).programs(SIM).library(GRAPH, members["graph.nb"]).binary
    said = application(node, program="node", library=library)
    assert (said["strict"], said["hybrid"]) == ([str(status)], [f"0, frames {where}, failure {status}"])


def test_an_unknown_mode_is_refused(application):
    assert application("3")["open"][0] == "expected options with a known mode"
