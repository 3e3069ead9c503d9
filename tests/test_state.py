"""A graph with state, through the runner, the C library and the Python runtime. Its right answers are whole numbers."""

import os
import signal

import numpy as np
import pytest

from bundles import DEFAULTS, verified
from graphs import graph_from, npy
from npuseal import ExecutionContext, InputError, Limits, Session, Settings, Task
from npuseal.backend.chip.reference import Reference
from npuseal.backend.native.application import library_header
from npuseal.backend.native.programs import SOURCES, ProgramBuilder
from npuseal.conformance.qualification import check_state
from npuseal.conformance.user_vectors import all_vectors
from npuseal.execution import vendor
from npuseal.policy import Subject, check
from npuseal.policy.elf import parse_elf
from processes import runners
from projects import REPOSITORY, Folder

# The pairs lie on both sides of the ordinary ends, in another order among the outputs, and no zero point is 0.
TOTAL = """
inputs:
  sum: {dtype: int8, shape: [1, 8], scale: 1.0, zero_point: -20}
  x: {dtype: int8, shape: [1, 8], scale: 1.0, zero_point: 0}
  last: {dtype: int8, shape: [1, 8], scale: 1.0, zero_point: 7}
nodes:
  - {op: Add, inputs: [sum, x], outputs: {new_sum: {dtype: int8, scale: 1.0, zero_point: -20}}}
  - {op: Add, inputs: [x, x], outputs: {twice: {dtype: int8, scale: 1.0, zero_point: 7}}}
  - {op: Add, inputs: [new_sum, last], outputs: {y: {dtype: int8, scale: 1.0, zero_point: 0}}}
outputs: [twice, y, new_sum]
state: {sum: new_sum, last: twice}
"""
SIM = DEFAULTS.target("sim")
X = (np.arange(4)[:, None, None] + np.arange(8)).astype(np.int8)
Y = X.cumsum(0) + 2 * np.concatenate([0 * X[:1], X[:-1]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = Folder.create(tmp_path_factory.mktemp("state"))
    folder.write("graphs/total/graph.yaml.j2", TOTAL)
    assert "carried rightly through a stream of 6 frames" in folder.scons("graph=total").stdout
    return folder


@pytest.fixture(scope="module")
def total(folder):
    return verified(folder.bundle("total").read_bytes())


def edited(context, name, old, new):
    """Builds programs with one edit to one of their fixed files."""
    text = (SOURCES / f"{name}.cc").read_text()
    assert old in text

    class Edited(ProgramBuilder):
        def fixed_object(self, part):
            if part != name:
                return super().fixed_object(part)
            return self._compile_once("edited", text.replace(old, new).encode(), "-c")

    return Edited(context.simulator_files.cross, context.simulator_files.interface, SIM)


def modes_of(context, programs, bundle):
    members = {"graph.nb": bundle.member("graph.nb")}
    members["bin/run"] = programs.runner(bundle.graph, members["graph.nb"]).binary

    def run(mode, inputs, size=0):
        return context.device(SIM).execute(vendor.runner_task(members, mode, Limits(wall_seconds=60), inputs)).stdout

    return run


def test_run_stream_carries_it(folder):
    folder.write("x.npy", npy(X[:, 0].astype(np.float32)))
    ran = folder.npuseal("run", folder.bundle("total"), "stream", "--input", "x.npy", "--output", "y.npy")
    assert "4 frames, 0 of 32 bytes differ" in ran.stdout
    assert np.array_equal(np.load(folder / "y.npy"), Y)


def test_soak_takes_it_for_ordinary_tensors(folder):
    assert "0 of 72 bytes differ" in folder.npuseal("run", folder.bundle("total"), "soak", "--frames", "3").stdout


def test_the_openvx_runner_carries_it(total):
    context = ExecutionContext(Settings(runtime="openvx"))
    assert modes_of(context, context.programs(SIM), total.bundle)("stream", X.tobytes()) == Y.astype(np.int8).tobytes()


@pytest.mark.parametrize("has_reference", [True, False])
def test_a_build_refuses_a_runner_that_forgets(context, total, has_reference):
    graph = total.bundle.graph
    reference = Reference(graph, total.bundle.arithmetic) if has_reference else None
    assert check_state(graph, all_vectors(graph), modes_of(context, context.programs(SIM), total.bundle), reference)
    forgetful = modes_of(context, edited(context, "run", "state::carry(output, input);", ""), total.bundle)
    with pytest.raises(vendor.WrongResultsError, match=r"not in a stream.*the first in frame 2"):
        check_state(graph, all_vectors(graph), forgetful, reference)


def test_policy_refuses_a_runner_with_other_pairs(total):
    runner = parse_elf(total.bundle.member("bin/run"), "run")
    other = graph_from(TOTAL.replace(", last: twice", ""), name="total")
    report = check(DEFAULTS.policy("run"), Subject(runner, SIM, other))
    assert [each.message for result in report.results if result.failed for each in result.findings] == [
        "the pairs of state are not the graph's"
    ]


@pytest.mark.parametrize("mode", ["cpu", "strict"])
def test_a_session_carries_it_until_it_is_reset(context, total, mode):
    with Session(total, mode, context) as session:
        assert np.array_equal([session(X[0]), *session.run_batch({"x": X[1:]})["y"]], Y)
        session.reset()
        assert np.array_equal(session.run_batch({"x": X})["y"], Y)
        with pytest.raises(InputError, match=r"expected the inputs \['x'\]"):
            session.run({"x": X[0], "sum": X[0]})


def test_a_caller_may_carry_it_instead(context, total):
    with Session(total, "cpu", context, carries_state=False) as session:
        assert [each[0, 1] for each in session(X[1], X[0], X[2])] == [9, 19, 3]


def test_a_session_falls_back_to_the_same_state(context, total):
    with Session(total, "hybrid", context) as session:
        results = [session(x) for x in X[:2]]
        os.kill(*runners(), signal.SIGKILL)
        results += [session(x) for x in X[2:]]
    assert np.array_equal(results, Y)
    assert (session.counters.npu_frames, session.counters.cpu_frames) == (2, 2)


@pytest.mark.parametrize(("failing_run", "counts"), [(0, [8, 0, 0]), (3, [2, 6, 1])])
def test_the_library_carries_it_and_falls_back_to_the_same_state(context, total, failing_run, counts):
    graph, nbg, name = total.bundle.graph, total.bundle.member("graph.nb"), "libnpuseal_total.so"
    library, call = bytes(total.bundle.member(f"lib/{name}")), "return graph(instance).Run();"
    if failing_run:
        failing = edited(context, "vx", call, f"static int runs; if (++runs == {failing_run}) return false; {call}")
        library = failing.library(graph, nbg).binary
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-I.", "a.c", name, "-Wl,-rpath,/stage,--allow-shlib-undefined"]
    inputs = {"a.c": REPOSITORY / "tests/programs/state.c", "npuseal_total.h": library_header(graph), name: library}
    files = {"a": context.simulator_files.cross.build(flags, inputs, driver="gcc"), name: library, "graph.nb": nbg}
    outcome = context.device(SIM).execute(Task(files, ["a", "/stage"], Limits(wall_seconds=60)))
    assert outcome.status == 0, outcome.stderr
    assert list(map(int, outcome.stderr.split())) == [*Y.ravel().tolist() * 3, *counts]


def test_diff_and_report_show_it(folder, built):
    assert "from new_sum" in folder.npuseal("diff", built.bundle(), folder.bundle("total"), status=None).stdout
    folder.npuseal("report", folder.bundle("total"), "-o", "page.html")
    assert "is what <code>new_sum</code> held" in (folder / "page.html").read_text()
