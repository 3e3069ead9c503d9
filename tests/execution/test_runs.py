"""`npuseal run`: the four modes, their files and their evidence."""

import gzip
import io
import json
import math
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bundles import DEFAULTS, flipped, resealed, verified
from graphs import graph_from, npy
from npuseal.backend.chip.arithmetic import choose_arithmetic
from npuseal.backend.lookup import lookup_table
from npuseal.conformance.comparison import compare
from npuseal.devices.device import Task
from npuseal.errors import InputError, RefusedError
from npuseal.execution.evidence import read_evidence
from npuseal.execution.frames import decode_inputs, encode_outputs, replay, write_pack
from npuseal.execution.modes import Modes, Result, Runnable
from npuseal.execution.readings import fnv1a, judge_bench, judge_soak
from npuseal.execution.record import run_and_record
from npuseal.execution.spool import Spool
from npuseal.execution.vendor import LoggingDevice, WrongResultsError
from npuseal.frontends.yaml.load import load_graph
from npuseal.graph.oracle import Oracle
from npuseal.sandbox import Limits, Outcome
from sketches import Sketch

X = np.random.default_rng(0).integers(0, 256, (5, 481), np.uint8)
Y = np.clip(np.rint(np.vectorize(math.erf)((X - 128.0) / 32) * 128) + 128, 0, 255).astype(np.uint8)


@pytest.fixture
def run(built, project):
    shutil.copy(built.bundle(), project / "b.tar")
    return lambda *arguments, **options: project.npuseal("run", "b.tar", *arguments, **options)


def test_twelve_seconds_of_frames_stream_without_a_wrong_byte(run, project, built):
    assert "1,201 frames, 0 of 577,681 bytes differ" in run("stream").stdout
    (evidence,) = read_evidence(project / "b.tar.evidence")
    assert (evidence.bundle, evidence.verdict, evidence.ran_on) == (built.digest(), "pass", "simulator")


@pytest.mark.slow
def test_soak_matches_every_checkpoint(run):
    output = run("soak").stdout
    for text in ("10,000 frames, 0 of 4,810,000", "10 of 10 match", "grew by", "CPU time", "nothing about hardware"):
        assert text in output


def test_bench_times_three_paths_and_disowns_the_figures(run):
    report = json.loads(run("bench", "--frames", "50", "--json").stdout)
    times = report["measurements"]
    assert report["comparison"]["frames"] == 151
    assert 0 < times["cpu_us"]["p50"] < times["run_us"]["p50"] < times["total_us"]["p50"] <= times["total_us"]["p99"]
    assert "nothing about hardware" in report["summary"]["note"]


def test_a_stream_of_files_is_recorded_and_replayed(run, project):
    project.write("x.NPY", npy(X))
    run("stream", "--input", "x.NPY", "--output", "y.npy", "--pack", "pack.tar")
    assert (np.load(project / "y.npy") == Y).all()
    assert "never overwritten" in run("stream", "--pack", "pack.tar", status=2).stderr
    project.write("x.raw", X[:2].tobytes())
    assert "nothing ran" in run("stream", "--input", "x.raw", "--output", "y.raw", "--replay", "pack.tar").stdout
    assert (project / "y.raw").read_bytes() == Y[:2].tobytes()
    assert len(read_evidence(project / "b.tar.evidence")) == 1
    for name in ("b.tar", "x.raw", "./pack.tar", "b.tar.evidence", "x.raw/y"):
        assert (
            Path(name).name
            in run("stream", "--input", "x.raw", "--replay", "pack.tar", "--output", name, status=2).stderr
        )
    assert "are for stream" in run("soak", "--input", "x.raw", status=2).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": flipped(X.tobytes(), 1000)}, "frame 2 is not the one that was recorded"),
        ({"inputs": X.tobytes() * 2}, "frame 5 is not"),
        ({"bundle": "b" * 64}, "expected a recording of the bundle"),
        ({"pack": flipped(write_pack("a" * 64, "simulator", X.tobytes(), Y.tobytes()), 5000)}, "changed after"),
    ],
)
def test_a_replay_refuses_anything_else(change, message):
    pack = write_pack("a" * 64, "simulator", X.tobytes(), Y.tobytes())
    arguments = {"pack": pack, "source": "p", "bundle": "a" * 64, "graph": graph_from(), "inputs": X.tobytes()}
    assert replay(**arguments)[0] == Y.tobytes()
    with pytest.raises(RefusedError, match=message):
        replay(**arguments | change)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.raw", bytes(500), "raw frames of 481 bytes"),
        ("x.raw", b"", "found 0 bytes"),
        ("x.npy", npy(X.astype(int)), "expected uint8, found int64"),
        ("x.npy", npy(np.full(481, np.nan)), "expected finite numbers"),
        ("-", npy(X.T), "expected shape"),
        ("x.npy", npy(np.tile(X, (999, 1)))[:-481], "bytes of data follow"),
        ("x.npy", npy(np.zeros((0, 481), np.uint8)), "found an empty uint8"),
        ("x.CSV", b"1," * 240 + b"1", "found text"),
        ("x", b"a,b\r\n" + b"1," * 237 + b"1\n", "found text"),
        ("-", b"RIFF....WAVE".ljust(481), "found a WAV file"),
    ],
)
def test_frames_that_do_not_fit_are_named(name, data, message):
    with pytest.raises(InputError, match=message):
        decode_inputs(graph_from(), data, name)


def test_frames_are_read_the_same_however_they_are_saved():
    many = np.tile(X, (999, 1))  # several chunks
    np.lib.format.write_array(third := io.BytesIO(), many, version=(3, 0))
    for name, data in (("x.npy", third.getvalue()), ("x.npy", npy(np.asfortranarray(many))), ("x", many.tobytes())):
        assert decode_inputs(graph_from(), data, name) == many.tobytes()
    assert decode_inputs(graph_from(), b"1," * 240 + b"1", "x.raw") == b"1," * 240 + b"1"


def test_a_stream_of_several_chunks_keeps_its_order(run, project):
    order = np.random.default_rng(0).integers(0, len(X), 5000)
    project.write("x.npy", npy(X[order]))
    assert "5,000 frames, 0 of 2,405,000 bytes" in run("stream", "--input", "x.npy", "--output", "y.npy").stdout
    assert (np.load(project / "y.npy") == Y[order]).all()


def test_a_compressed_bundle_is_named_as_one(built, project):
    project.write("b.tar.gz", gzip.compress(built.bundle().read_bytes()))
    assert "gzip -d" in project.npuseal("verify", "b.tar.gz", status=2).stderr


def test_floats_are_quantised_and_given_back(run, project):
    reals = np.float32([[0.5] * 481, [-1] * 480 + [9]])
    project.write("x.npy", npy(reals))
    ran = run("stream", "--input", "x.npy", "--output", "y.npy", "--floats")
    assert "warning: x.npy: x: 1 of 962 values are outside -4 to 3.96875" in ran.stderr
    found = np.load(project / "y.npy")
    assert (found.dtype, found[:, 0].tolist(), found[1, -1]) == ("float32", [67 / 128, -108 / 128], 127 / 128)
    assert "--floats needs" in run("stream", "--output", "y.raw", "--floats", status=2).stderr


def test_several_outputs_go_in_an_npz():
    graph = load_graph(DEFAULTS, "mask_estimator")
    outputs = np.arange(2 * graph.frame_bytes(graph.outputs)).astype(np.uint8).tobytes()
    (written,) = encode_outputs(graph, Spool([outputs]), "y.npz")
    assert graph.pack(graph.outputs, np.load(io.BytesIO(written))) == outputs
    with pytest.raises(InputError, match="holds one tensor"):
        encode_outputs(graph, Spool(), "y.npy")


def test_raw_frames_under_the_name_of_a_text_are_warned_of(caplog):
    assert list(encode_outputs(graph_from(), Spool([X.tobytes()]), "y.CSV")) == [X.tobytes()]
    assert "y.CSV gets raw frames, not text" in caplog.text


def test_wrong_values_are_recorded_and_stop_approval(built, context, project):
    bundle = verified(built.bundle().read_bytes()).bundle
    shutil.copy(built.bundle(), project / "b.tar")
    nodes = (bundle.graph.nodes[0].model_copy(update={"op": "Tanh"}),)
    subject = Runnable(bundle.digest, bundle.manifest, bundle.graph.model_copy(update={"nodes": nodes}), bundle.members)
    modes = Modes(subject, context, LoggingDevice(context.device(DEFAULTS.target("sim")), project / "logs"))
    with pytest.raises(WrongResultsError, match="recorded in"):
        run_and_record(modes, "soak", lambda: modes.soak(3), project / "b.tar.evidence")
    project.npuseal("keygen", "--out", "k")
    assert "gave wrong values in soak" in project.npuseal("approve", "b.tar", "--key", "k.key", status=1).stderr
    project.write("b.tar", resealed(built.bundle().read_bytes(), linked_against="sdk"))
    assert "lib/libtim-vx.so" in project.npuseal("verify", "b.tar", status=1).stderr


def test_a_pass_with_differences_says_what_was_allowed(built, context, tmp_path):
    exact = Runnable.of(verified(built.bundle().read_bytes()).bundle)
    graph, device = exact.graph.replace(tolerance=1), LoggingDevice(context.device(DEFAULTS.target("sim")), tmp_path)
    modes = Modes(replace(exact, graph=graph, arithmetic=choose_arithmetic(graph, None, None)), context, device)
    result = Result(Outcome(0, b"", b""), compare(graph, bytes(481), b"\1" * 481), None)
    stream, qualify = (run_and_record(modes, mode, lambda: result, tmp_path)[0] for mode in ("stream", "qualify"))
    assert stream.summary["allowed"].startswith("2 codes, as the ideal result stands in for 1 node with no rule (Erf ")
    assert qualify.summary["allowed"] == "1 code, which is the graph's tolerance"


def test_a_checkpoint_catches_another_digest():
    assert fnv1a(b"foobar") == 0x85944171F73967E8
    readings = np.array([[fnv1a(b"ab"), fnv1a(b"cd"), 1, 1]], np.uint64)
    assert judge_soak(b"ab", b"cd", readings)[0]["checkpoints"] == 1
    for inputs, outputs, kind in ((b"xb", b"cd", "inputs"), (b"ab", b"cx", "outputs")):
        with pytest.raises(RefusedError, match=f"expected {kind} of digest"):
            judge_soak(inputs, outputs, readings)


def test_bench_refuses_a_coarse_clock():
    with pytest.raises(RefusedError, match="too coarse"):
        judge_bench(np.array([[3000, 68_000, 86_000, 1000]] * 200, np.uint64), has_cpu_path=True)


@pytest.mark.parametrize(
    ("request_", "message"), [(b"\1", b"cut short"), (bytes(485) + struct.pack("<I", 300), b"does not fit")]
)
def test_the_runner_refuses_a_bad_request(built, context, request_, message):
    members = verified(built.bundle().read_bytes()).bundle.members
    outcome = context.device(DEFAULTS.target("sim")).execute(Task(members, ["bin/run", "bench"], Limits(), request_))
    assert (outcome.status, message in outcome.stderr) == (1, True)


def test_random_floats_are_finite():
    sketch = Sketch("float16")
    graph = sketch.graph(sketch.node("Relu", sketch.input(500)))
    values = np.frombuffer(Runnable("", None, graph, {}).random_frames(20), np.float16)
    assert 1.9 < np.abs(values).max() < 2


@pytest.mark.parametrize(
    ("name", "rows"), [("erf_mask", 1), ("affine_erf", 481), ("mask_estimator", 0), ("fixed_conv", 0)]
)
def test_a_lookup_table_equals_the_oracle(name, rows):
    graph = load_graph(DEFAULTS, name)
    table = np.frombuffer(lookup_table(graph), np.uint8).reshape(-1, 256)
    assert len(table) == rows
    if rows:
        assert table[np.arange(481) % rows, X].tobytes() == Oracle(graph).stream(X.tobytes())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("qualify --frames 2", "--frames does not go with"),
        ("stream --replay p --pack q", "--replay does not go with"),
        ("qualify --image root --device adb://none", "virtual device alone"),
        ("stream --json --output -", "would share standard output"),
        ("soak --frames 1000000000", "over the limit"),
        ("stream --frames 1 --replay b.tar", "expected a pack"),
    ],
)
def test_a_request_that_cannot_be_met_runs_nothing(run, project, arguments, message):
    assert message in run(*arguments.split(), status=2).stderr
    assert not (project / "b.tar.evidence").exists()


def test_a_graph_cannot_be_written_under_the_name_all(built, project):
    nbg = built / "build/sim/erf_mask/graph.nb"
    assert "means every graph" in project.npuseal("nbg", nbg, "--to-graph", "all", status=2).stderr
