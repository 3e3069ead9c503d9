"""npuseal.runtime: a bundle as a function, and what it does when its runner is lost."""

import contextlib
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from bundles import DEFAULTS, flipped, verified
from npuseal import runtime
from npuseal.errors import BlockedError, InputError, RefusedError
from npuseal.execution.context import ExecutionContext
from npuseal.execution.exchange import exchange
from npuseal.graph.oracle import Oracle
from npuseal.graph.storage import graph_files
from npuseal.project import Project
from npuseal.runtime import Counters, Session
from npuseal.sandbox import Channel
from processes import runners
from standins import standin, standin_root  # noqa: F401

X = np.random.default_rng(1).integers(0, 256, (6, 481), np.uint8)


@pytest.fixture(scope="module")
def erf(built):
    return verified(built.bundle().read_bytes())


@pytest.fixture(scope="module")
def right(erf):
    return Oracle(erf.bundle.graph)({"x": X})["y"]


@pytest.mark.parametrize(
    ("mode", "counters"),
    [("cpu", Counters(0, 6, 0)), *((mode, Counters(6, 0, 1, None, "simulator")) for mode in ("hybrid", "strict"))],
)
def test_a_bundle_is_called_like_a_function(built, right, mode, counters):
    with ThreadPoolExecutor(1) as pool:  # the thread that opened it may end first
        session = pool.submit(runtime.open, built.bundle(), mode).result()
    with session, ThreadPoolExecutor(3) as pool:
        assert len(runners()) == counters.npu_starts
        assert (np.stack([session(x=X[0]), *pool.map(session, np.asfortranarray(X)[1:])]) == right).all()
    assert (session.counters, runners()) == (counters, [])
    with pytest.raises(InputError, match="closed"):
        session(X[0])


@pytest.mark.parametrize(("harm", "reason"), [(signal.SIGKILL, "is gone|ended after"), (signal.SIGSTOP, "in 1 s")])
def test_after_a_kill_or_a_hang_every_frame_is_the_cpus(erf, context, right, harm, reason):
    with Session(erf, "hybrid", context, timeout=1) as session:
        results = [session(x) for x in X[:2]]
        os.kill(*runners(), harm)
        results += [session(x) for x in X[2:]]
    assert (np.stack(results) == right).all()
    assert replace(session.counters, failure=None) == Counters(2, 4, 1, None, "simulator")
    assert any(text in session.counters.failure for text in reason.split("|"))


class CutShort(ExecutionContext):
    """The real runner, behind a relay that passes three frames and a half."""

    def device(self, target):
        device = super().device(target)
        start = device.start

        @contextlib.contextmanager
        def relayed(task):
            reader, writer = os.pipe()

            def relay():
                with open(writer, "wb", 0) as out:  # noqa: PTH123
                    out.writelines(os.read(channel.replies, 1) for _ in range(481 * 7 // 2))

            with start(task) as channel:
                threading.Thread(target=relay, daemon=True).start()
                yield Channel(channel.requests, reader)
            os.close(reader)

        device.start = relayed
        return device


def test_a_short_frame_latches_too(erf, right):
    with Session(erf, "hybrid", CutShort()) as session:
        assert (np.stack([session(x) for x in X]) == right).all()
    assert session.counters == Counters(2, 4, 1, "the runner ended after 240 of 481 bytes", "simulator")


def test_strict_raises_and_never_tries_again(erf):
    with Session(erf, "strict", CutShort()) as session:
        session(X[0]), session(X[1])
        for message in ("ended after 240", "not tried again"):
            with pytest.raises(RefusedError, match=message):
                session(X[2])
    assert (session.counters.cpu_frames, session.counters.npu_starts) == (0, 1)


@pytest.mark.parametrize(("member", "reason"), [("graph.nb", "CRC of the file"), ("vectors/expected.bin", "disagrees")])
def test_a_runner_that_fails_its_first_vector_gets_no_frame(erf, context, right, member, reason):
    members = erf.bundle.members | {member: flipped(erf.bundle.member(member), -1)}
    damaged = replace(erf, bundle=replace(erf.bundle, members=members))
    with pytest.raises(RefusedError, match=reason):
        Session(damaged, "strict", context)
    with Session(damaged, "hybrid", context) as session:
        assert (session(X[0]) == right[0]).all()
    assert (session.counters.npu_frames, session.counters.ran_on) == (0, None)


def test_the_simulator_is_not_started_for_the_wave(erf, context):
    counters = Session(replace(erf, target=DEFAULTS.target("wave")), "hybrid", context).counters
    assert (counters.npu_starts, "was not started" in counters.failure) == (0, True)


def test_a_callers_mistake_is_an_error_and_does_not_latch(erf, context):
    with Session(erf, "hybrid", context) as session:
        for arguments in ([X[0].astype(float)], [X], [list(X[0])], [], [X[0], X[1]]):
            with pytest.raises(InputError, match="expected"):
                session(*arguments)
        session(X[0])
    assert session.counters.npu_frames == 1
    with pytest.raises(InputError, match="Did you mean hybrid"):
        Session(erf, "hybird", context)


@pytest.mark.parametrize("scheme", ["adb", "ssh"])
def test_it_runs_on_a_live_device(built, right, standin, project, scheme):  # noqa: F811
    def stream():
        with runtime.open(built.bundle(), "strict", standin.urls[scheme], project=Project(project.root)) as erf:
            return np.stack([erf(x) for x in X]), erf.counters

    results, counters = standin.call(stream)
    assert (results == right).all()
    assert counters == Counters(6, 0, 1, None, "simulator")


def test_a_long_reply_is_a_failure():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(bytes(5))
        with pytest.raises(RefusedError, match="more than 4 bytes"):
            exchange(Channel(ours.fileno(), ours.fileno()), b"x", 4, 5)


def test_a_contract_needs_strict_mode_and_vectors(erf, context):
    graph = erf.bundle.graph.replace(nodes=())
    unrun = erf.bundle.manifest.qualification.model_copy(update={"vectors": ()})
    manifest = erf.bundle.manifest.model_copy(update={"qualification": unrun})
    members = erf.bundle.members | graph_files(graph)
    del members["arithmetic.json"]
    contract = replace(erf, bundle=replace(erf.bundle, manifest=manifest, members=members))
    with pytest.raises(InputError, match="no CPU path"):
        Session(contract, "hybrid", context)
    with pytest.raises(BlockedError, match="no vectors"):
        Session(contract, "strict", context)
