"""Live devices, through a real adbd, sshd and Dropbear. Small shell scripts play the programs that misbehave."""

# ruff: noqa: F811 - fixtures are imported

import json
import os
import shutil
import stat
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from board_libraries import driver_library, tim_vx_library
from npuseal.devices.device import COMPILE_ROOT, Task
from npuseal.devices.remote import connect
from npuseal.errors import BlockedError, RefusedError
from npuseal.project import Project
from npuseal.sandbox import Limits
from npuseal.schema import sha256
from npuseal.tools import Tool, require
from projects import REPOSITORY
from standins import DROPBEAR, PARAMETERS, PROFILE, SSH_PORT, URLS, age_adbd, no_vsock, standin, standin_root, target  # noqa: F401

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("url", URLS.values(), ids=URLS)
ADB, SSH, OLD_ADB = URLS["adb"], URLS["ssh"], "old adb"
every = pytest.mark.parametrize("url", [ADB, SSH, OLD_ADB, DROPBEAR], ids=[*URLS, "old-adb", "dropbear"])
COUNT = "echo attempt >>/var/attempts; "
# The server's process for this connection is the nearest ancestor that is no shell.
CUT = 'p=$PPID; while [ "$(cat /proc/$p/comm)" = sh ]; do p=$(cut -d" " -f4 /proc/$p/stat); done; kill -9 $p; '


def script(text, *arguments, files=(), limits=None, **options):
    members = {"bin/program": f"#!/bin/sh\n{text}\n".encode(), **dict(files)}
    return Task(members, ["bin/program", *arguments], Limits(**limits or {}), **options)


class Bench:
    def __init__(self, board, folder):
        self.board, self.folder = board, folder

    def call(self, function, url=ADB, to=None):
        def in_child():
            if url == OLD_ADB:
                age_adbd()
            return function(connect(ADB if url == OLD_ADB else url, to or target(), self.folder))

        return self.board.call(in_child)

    def execute(self, task, url=ADB, to=None):
        return self.call(lambda device: device.execute(task), url, to)

    def fails(self, task, url=ADB, to=None, kind=RefusedError):
        """The record, which the error names."""
        with pytest.raises(kind) as failure:
            self.execute(task, url, to)
        record = self.records[-1]
        assert str(self.folder / f"{record['id']}.json") in failure.value.hint
        assert (record["verdict"], record["error"]) == (kind.verdict, failure.value.message)
        return record | {"hint": failure.value.hint}

    @property
    def records(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.iterdir())]

    @property
    def attempts(self):
        path = self.board.root / "var/attempts"
        return len(path.read_text().split()) if path.exists() else 0

    @property
    def left(self):
        return sorted(path.name for path in (self.board.root / "tmp").iterdir())


@pytest.fixture
def bench(standin, tmp_path):
    return Bench(standin, tmp_path / "records")


def contents(root):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in (root, *root.rglob("*"))}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@every
def test_a_run_carries_bytes_and_words_unchanged_and_removes_only_its_own(bench, url):
    bench.board.write("tmp/theirs", "")
    word, data = "a b'; echo $(id) \"\n*", bytes(range(256)) * 4096
    text = f"""cat; printf '%s|' "$1" "$HOME" "$(cat $LD_LIBRARY_PATH/libsdk.so)" >&2
        mkdir -p "{COMPILE_ROOT}/a 1"; printf made >"{COMPILE_ROOT}/a 1/out"; exit 7"""
    outcome = bench.execute(script(text, word, files={"lib/libsdk.so": b"sdk"}, stdin=data, fetch=True), url)
    assert (outcome.status, outcome.stdout, outcome.stderr.decode()) == (7, data, f"{word}||sdk|")
    assert outcome.files == {f"{COMPILE_ROOT}/a 1/out": b"made"}
    assert bench.records == [record := outcome.record]
    assert (record["verdict"], record["origin"], record["left"]) == ("failed", "simulator", [])
    assert record["staged"]["lib/libsdk.so"] == sha256(b"sdk")
    assert record["temperature"] == {"before": {"thermal_zone0 npu": 41.5}, "after": {"thermal_zone0 npu": 41.5}}
    assert bench.left == ["theirs"]


@pytest.mark.parametrize("url", [OLD_ADB, DROPBEAR], ids=["old-adb", "dropbear"])
def test_files_arrive_without_head_c(bench, url):
    bench.board.write("bin/head", '#!/bin/sh\n[ "$1" != -c ] && exec busybox head "$@"')
    data = np.random.default_rng(0).bytes(3_000_001)
    outcome = bench.execute(script("cat stage/empty -", files={"empty": b""}, stdin=data), url)
    assert outcome.stdout == data


def test_an_old_adbd_without_stty_says_so(bench):
    (bench.board.root / "bin/stty").unlink()
    assert "stty: not found" in bench.fails(script(COUNT), OLD_ADB, kind=BlockedError)["error"]


def test_the_driver_is_found_where_vendors_put_it(bench):
    (bench.board.root / "usr/lib/libGAL.so").unlink()
    bench.board.write("vendor/lib/libGAL.so", "\0$VERSION$6.4.11.p2:745085$\0")
    bench.board.write("var/kernel.log", "[    2.8] Galcore version 6.4.11.p2.745085\n")
    bench.board.write("etc/profile.d/npu.sh", 'export VIVANTE_SDK_DIR="/opt/npu"\n')
    bench.board.write("opt/npu/include/CL/cl_viv_vx_ext.h", "")
    outcome = bench.execute(task := script("echo $VIVANTE_SDK_DIR"))
    seen = outcome.record["before"]
    assert (seen["driver_version"], seen["library_version"]) == ("6.4.11.p2.745085", "6.4.11.p2:745085")
    assert (outcome.stdout, seen["alerts"]) == (b"/opt/npu\n", [])
    assert "/vendor/lib/libGAL.so" in seen["libraries"]
    assert bench.execute(task, to=target(PROFILE + 'environment.VIVANTE_SDK_DIR = "/ours"')).stdout == b"/ours\n"


def test_each_preflight_refusal_fires_before_anything_is_staged(bench):
    board = bench.board
    pins = f'kernel = "4.19"\nlibraries = {{ "/usr/lib/libGAL.so" = "{"0" * 64}" }}\n'
    profile = PROFILE.replace("major = 1", "major = 199").replace("minor = 7", "minor = 0") + pins
    for name, content in {
        "sys/devices/soc0/serial_number": "OTHER",
        f"{PARAMETERS}/recovery": "1",
        "usr/lib/libCLC.so": "",
        "usr/lib/libGAL.so": "\0$VERSION$6.4.6:769531$\0",
        "sys/kernel/debug/gc/version": "6.4.19.5.946407 built at somewhere",
        "bin/dmesg": "#!/bin/sh\nexit 1",
        "bin/df": "#!/bin/sh\necho tmpfs 100 99 1 99% /tmp",
        "tmp/npuseal-work/theirs": "",
        "tmp/npuseal-compile/theirs": "",
    }.items():
        board.write(name, content)
    before = contents(board.root)
    record = bench.fails(script(COUNT, files={"lib/libCLC.so.1": bytes(4096)}, fetch=True), to=target(profile))
    assert [problem["check"] for problem in record["problems"]] == [
        *("major", "minor", "serial", "kernel", "parameter recovery", "library /usr/lib/libGAL.so"),
        *("absent", "absent", "version", "kernel log", "work root", "work root", "space"),
    ]
    assert "driver is 6.4.19.5.946407, but libGAL.so is 6.4.6:769531" in record["error"]
    assert (record["stage"], record["attempts"]) == ("before", 0)
    assert contents(board.root) == before


def test_a_missing_node_is_told_from_a_forbidden_one_and_from_a_plain_file(bench):
    node = bench.board.root / "dev/galcore"
    node.unlink()
    assert "/dev/galcore does not exist" in bench.fails(script(COUNT))["error"]
    os.mknod(node, stat.S_IFCHR, 0)  # 0:0 is the one character device that anyone may make
    assert "exists, but user 1000 cannot read and write it" in bench.fails(script(COUNT))["error"]
    bench.board.write("dev/galcore", "")
    assert "expected a character device" in bench.fails(script(COUNT))["error"]
    assert bench.attempts == 0


def test_a_process_that_holds_the_node_fails_its_own_run_and_stops_the_next(bench):
    holder = "exec 5</dev/galcore; sleep 600 &"
    assert "holders: was ()" in bench.fails(script(holder))["error"]
    assert "/dev/galcore is held by" in bench.fails(script(COUNT))["error"]
    assert bench.execute(script(COUNT), to=target(PROFILE.replace("exclusive = true", ""))).status == 0
    assert bench.attempts == 1


def test_a_staged_driver_library_is_the_one_compared_with_the_kernel(bench):
    record = bench.fails(script(COUNT, files={"lib/libGAL.so": b"$VERSION$6.4.22:1$"}))
    assert "driver is 6.4.19.5.946407, but libGAL.so is 6.4.22:1" in record["error"]


def test_a_device_without_sha256sum_is_blocked(bench):
    (bench.board.root / "bin/sha256sum").unlink()
    assert "lacks these commands: sha256sum" in bench.fails(script(COUNT), kind=BlockedError)["error"]


@both
def test_the_stand_in_never_passes_as_hardware(bench, url):
    bench.board.write("bin/uname", "#!/bin/sh\necho aarch64")
    origin, description = bench.call(lambda device: (device.origin, device.description), url)
    assert origin == "simulator"
    assert "simulator" in description
    before = contents(bench.board.root)
    assert "is the virtual device" in bench.fails(script(COUNT), url, Project(REPOSITORY).target("wave"))["error"]
    assert contents(bench.board.root) == before


@every
def test_a_lost_connection_is_recorded_and_nothing_reconnects(bench, url):
    record = bench.fails(script(f"{COUNT}{CUT}exec sleep 600"), url, kind=BlockedError)
    assert "connection was lost" in record["error"]
    assert (record["stage"], record["attempts"], bench.attempts, len(bench.records)) == ("run", 1, 1, 1)
    assert (record["left"], bench.left) == (["/tmp/npuseal-work"], ["npuseal-work"])
    status = bench.board.root / "tmp/npuseal-work/status"
    wait_for(lambda: status.exists() and status.read_text() == "137\n")
    other = SSH if url in {ADB, OLD_ADB} else ADB
    assert "/tmp/npuseal-work exists" in bench.fails(script(COUNT), other)["error"]


@every
def test_a_hang_ends_at_the_wall_time_limit_with_the_program_gone(bench, url):
    text = f"{COUNT}echo $$; trap '' HUP TERM; exec sleep 600"
    outcome = bench.execute(script(text, limits={"wall_seconds": 1}), url)
    assert (outcome.status, outcome.record["verdict"], bench.attempts, bench.left) == (None, "failed", 1, [])
    assert "wall-time" in bench.records[0]["error"]
    assert bench.execute(script(f"test -e /proc/{int(outcome.stdout)}"), url).status == 1


@both
@pytest.mark.parametrize(("tool", "stage", "attempts"), [("head", "stage", 0), ("cat", "fetch", 1)])
def test_a_corrupt_transfer_is_recorded_and_not_repeated(bench, url, tool, stage, attempts):
    bench.board.write(f"bin/{tool}", f"#!/bin/sh\nbusybox {tool} \"$@\" | tr '\\001' '\\002'")
    record = bench.fails(script(f"{COUNT}busybox cat", stdin=b"\1"), url)
    assert "corrupted in transfer" in record["error"]
    assert (record["stage"], record["attempts"], bench.attempts) == (stage, attempts, attempts)
    assert (len(bench.records), bench.left) == (1, [])


def harm(name, line):
    return f"(cat /{name}; echo '{line}') >/var/new; mv /var/new /{name}; "


@both
def test_changed_health_refuses_a_run_that_exited_with_0(bench, url):
    text = harm("var/kernel.log", "[9.0] [galcore]: NPU[0] hang") + harm(f"{PARAMETERS}/recovery", "1")
    record = bench.fails(script(f"{COUNT}{text}{harm('usr/lib/libGAL.so', 'x')}rm /dev/galcore"), url)
    assert [problem["check"] for problem in record["problems"]] == ["node", "parameters", "libraries", "kernel alert"]
    assert (record["status"], record["stage"], bench.attempts, bench.left) == (0, "after", 1, [])


def test_a_run_that_waited_behind_a_harmful_one_does_not_start(bench):
    task = script(COUNT + harm("var/kernel.log", "Oops"))

    def race(device):
        with ThreadPoolExecutor(2) as pool:
            return sorted(run.exception().message for run in [pool.submit(device.execute, task) for _ in range(2)])

    health, waited = bench.call(race)
    assert "changed during the run" in health
    assert "while this one waited" in waited
    assert (bench.attempts, len(bench.records)) == (1, 2)


def test_runs_take_turns(bench):
    def race(device):
        with ThreadPoolExecutor(3) as pool:
            return [
                outcome.status for outcome in pool.map(device.execute, [script("mkdir /var/x && rmdir /var/x")] * 3)
            ]

    assert bench.call(race) == [0, 0, 0]
    assert len({record["id"] for record in bench.records}) == 3


def test_limits_hold_on_the_device(bench):
    outcome = bench.execute(script("exec yes", limits={"file_mib": 1}))
    assert "file size limit" in outcome.ending
    assert len(outcome.stdout) == 1 << 20
    many = script(f"mkdir {COMPILE_ROOT}; cd {COMPILE_ROOT}; touch a b", limits={"files": 1}, fetch=True)
    assert "wrote 2 files" in bench.fails(many)["error"]
    assert bench.left == []


@every
def test_start_streams_frames_and_nothing_else(bench, url):
    frames = [bytes([n]) + bytes(range(256)) for n in range(50)]

    def converse(device):
        replies = []
        with device.start(script("echo noise >&2; exec cat")) as channel:
            for frame in frames:
                os.write(channel.requests, frame)
                replies.append(b"")
                while len(replies[-1]) < len(frame):
                    replies[-1] += os.read(channel.replies, 4096) or pytest.fail("the stream ended")
        return replies

    assert bench.call(converse, url) == frames
    [record] = bench.records
    assert (record["verdict"], record["stderr"], bench.left) == ("passed", "noise\n", [])


def test_a_stream_whose_caller_fails_is_still_ended_and_recorded(bench):
    def stumble(device):
        with device.start(script("exec cat")):
            raise KeyError

    with pytest.raises(KeyError):
        bench.call(stumble)
    assert ([record["verdict"] for record in bench.records], bench.left) == (["interrupted"], [])


@every
def test_a_connection_lost_in_a_stream_is_a_failure(bench, url):
    def listen(device):
        with device.start(script(f"read _; {CUT}exec cat")) as channel:
            os.write(channel.requests, b"\n")
            os.read(channel.replies, 1)

    with pytest.raises(BlockedError, match="record is"):
        bench.call(listen, url)
    assert [(record["verdict"], record["attempts"]) for record in bench.records] == [("blocked", 1)]


def test_urls_are_text_and_an_unreachable_device_is_recorded(bench):
    assert bench.execute(script("true"), f"ssh://user@127.0.0.1:{SSH_PORT}").status == 0
    for url, said in {"adb://other": "not found", "ssh://-V": "hostname", "ssh://127.0.0.1:1": "refused"}.items():
        record = bench.fails(script(COUNT), url, kind=BlockedError)
        assert (record["stage"], said in record["error"]) == ("connect", True), record


def test_probe_changes_nothing_and_its_file_unblocks_the_target(bench, project):
    folder = bench.board.folder(project)
    unpinned = '[device]\nnode = "/dev/galcore"\nrequired = ["serial", "kernel", "minor", "parameters", "libraries"]'
    folder.edit("toolchains/targets/standin.toml", PROFILE, unpinned)
    record = bench.fails(script(COUNT), to=target(unpinned), kind=BlockedError)
    assert f"npuseal device probe {ADB} --target standin" in record["hint"]

    before = contents(bench.board.root)
    probe = ("device", "probe", SSH, "--target", "standin", "--out", "pins.toml")
    assert "not hardware" in folder.npuseal(*probe).stdout
    assert "already exists" in folder.npuseal(*probe, status=2).stderr
    assert "virtual device" in folder.npuseal("device", "probe", SSH, "--target", "wave", status=1).stderr
    report = json.loads(folder.npuseal("device", "probe", ADB, "--json").stdout)
    assert (report["origin"], report["pins"]["serial"], report["problems"]) == ("simulator", "STANDIN-1", [])
    assert contents(bench.board.root) == before

    shutil.move(folder / "pins.toml", folder / "toolchains/targets/standin.toml")
    adopted = Project(folder.root).target("standin")
    assert bench.execute(script(COUNT), to=adopted).status == 0
    bench.board.write("usr/lib/libGAL.so", "another")
    assert "library /usr/lib/libGAL.so" in bench.fails(script(COUNT), to=adopted)["error"]


def nbg(bundle):
    with tarfile.open(bundle) as archive:
        return archive.extractfile("graph.nb").read()


@both
def test_a_build_on_the_stand_in_gives_the_local_nbg_and_streams(standin, project, built, url):
    folder = standin.folder(project, needs_sandbox=True)
    assert (
        "the chip's own arithmetic, at every node"
        in folder.scons("graph=erf_mask", "target=standin", f"device={url}").stdout
    )
    bundle = folder.bundle(target="standin")
    assert nbg(bundle) == nbg(built.bundle())
    assert "simulator" in folder.npuseal("verify", bundle).stdout
    records = [json.loads(path.read_text()) for path in sorted(folder.root.rglob("device-records/*.json"))]
    assert [record["command"][1] for record in records] == ["--a1", "--a2", "qualify"]

    np.save(folder / "in.npy", np.random.default_rng(0).integers(0, 256, (20, 481), np.uint8))
    result = folder.npuseal("run", bundle, "stream", "--device", url, "--input", "in.npy", "--output", "out.npy")
    assert "simulator" in result.stdout
    assert np.load(folder / "out.npy").shape == (20, 481)
    assert not any((standin.root / "tmp").iterdir())


def test_a_device_checks_a_network_in_pieces_and_traces_it(standin, project):
    folder = standin.folder(project, needs_sandbox=True)
    folder.scons("graph=mask_estimator", "target=standin", f"device={DROPBEAR}")
    records = [json.loads(path.read_text()) for path in sorted(folder.root.rglob("device-records/*.json"))]
    assert [record["command"][1] for record in records] == ["--a1", "--a2", "qualify", "--a1", "qualify"]
    assert "no layers" in folder.npuseal("profile", folder.bundle("mask_estimator", "standin"), status=3).stderr
    traced = json.loads(folder.npuseal("trace", "mask_estimator", "--target=standin", "--device", ADB, "--json").stdout)
    assert (traced["ran_on"], traced["first_wrong"]) == ("simulator", None)
    assert {"features0", "next_state", "mask"} <= {node["nodes"][-1] for node in traced["nodes"]}


def test_probe_and_preflight_read_the_tim_vx_and_the_driver(bench, project, built):
    with tarfile.open(built.bundle()) as archive:
        members = {name: archive.extractfile(name).read() for name in ("bin/run", "graph.nb")}
    task, folder = Task(members, ["bin/run", "qualify"], Limits()), bench.board.folder(project)
    (unknown,) = bench.execute(task).record["not_checked"]  # the bridge has vtables, but no version check
    assert "whether the driver loads" in unknown

    for path in [path for name in ("OpenVX", "NBG", "VIP") for path in bench.board.root.glob(f"lib*/lib{name}*")]:
        path.unlink()
    bench.board.write("lib64/libtim-vx.so", tim_vx_library(is_new=False))
    bench.board.write("vendor/lib/libOpenVX.so.1", driver_library(0x1000F))
    record = bench.fails(task)
    tim_vx, driver = problems = [f"{each['check']}: {each['message']}" for each in record["problems"]]
    assert "has the vtables of TIM-VX 1.1.5" in tim_vx
    assert "up to 0x0001000f, and this NBG is 0x00010020" in driver
    assert (record["attempts"], bench.left) == (0, [])
    report = folder.npuseal("device", "probe", ADB, "--target", "standin", "--out", "pins.toml", "--json").stdout
    assert json.loads(report)["problems"] == problems
    assert "newest_nbg_version = 0x0001000f" in (folder / "pins.toml").read_text()

    sealed = {"lib/libtim-vx.so": tim_vx_library(), "lib/libOpenVX.so": driver_library(0x10020)}
    assert bench.execute(Task(members | sealed, task.command, task.limits)).record["attempts"] == 1


def test_the_servers_run_under_a_filter_that_refuses_vsock(bench, tmp_path):
    assert bench.execute(script("grep Seccomp: /proc/self/status")).stdout.split() == [b"Seccomp:", b"2"]
    (tmp_path / "filter").write_bytes(no_vsock())
    code = "from socket import *; socket(); print('inet'); socket(AF_VSOCK)"
    bwrap = [require(Tool.QEMU_BUBBLEWRAP) / "bin/bwrap", "--unshare-all", "--ro-bind", "/", "/", "--seccomp", "0"]
    with (tmp_path / "filter").open() as program:
        result = subprocess.run([*bwrap, sys.executable, "-c", code], stdin=program, capture_output=True, check=False)
    assert result.stdout == b"inet\n"
    assert b"Address family not supported" in result.stderr
