"""Fetching, with the real Conan and rattler, from a channel of one tiny package that the test serves."""

import hashlib
import http.server
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest

from projects import Folder

REQUIRE = (sys.executable, "-c", "from npuseal.tools import Tool, require; print(require(Tool.QEMU_BUBBLEWRAP))")
PIN = (sys.executable, "-c", "from npuseal.tools import Tool; print(Tool.QEMU_BUBBLEWRAP.pin)")


def conda_package(version):
    payload = {"bin/tiny": version, "etc/tiny.conf": "settings"}
    paths = [{"_path": name, "path_type": "hardlink"} for name in payload]
    index = {"name": "tiny", "version": version, "build": "0", "build_number": 0, "subdir": "linux-64"}
    info = {"info/index.json": json.dumps(index), "info/paths.json": json.dumps({"paths": paths, "paths_version": 1})}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:bz2") as archive:
        for name, text in (info | payload).items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


class Channel(http.server.ThreadingHTTPServer):
    """Serves `package`, and holds each answer back while `open` is clear."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Download)
        self.package, self.requests = b"", []
        self.asked, self.open = threading.Event(), threading.Event()
        self.open.set()

    def stop(self):
        self.open.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Some clients are killed on purpose."""


class Download(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.asked.set()
        self.server.open.wait()
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.package)))
        self.end_headers()
        self.wfile.write(self.server.package)


@pytest.fixture
def channel():
    server = Channel()
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield server
    server.stop()


@pytest.fixture
def checkout(tmp_path, channel):
    folder = Folder.checkout(tmp_path / "checkout")
    folder.env |= {
        "NPUSEAL_HOME": str(tmp_path / "a home"),
        "NPUSEAL_CONDA_CHANNEL": f"http://127.0.0.1:{channel.server_port}/channel",
        "NO_PROXY": "127.0.0.1",
    }
    publish(folder, channel, "1")
    return folder


def publish(checkout, channel, version):
    channel.package = package = conda_package(version)
    entry = {"name": "tiny", "version": version, "build": "0", "subdir": "linux-64", "extension": ".tar.bz2"}
    entry |= {"size": len(package), "sha256": hashlib.sha256(package).hexdigest()}
    lines = [f"{key} = {json.dumps(value)}" for key, value in entry.items()]
    checkout.write("toolchains/locks/qemu-bubblewrap.toml", "\n".join(["[[package]]", *lines]))


def fetch(checkout):
    return Path(checkout.run(*REQUIRE).stdout.strip())


def start_fetch(checkout):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(REQUIRE, cwd=checkout.root, env=os.environ | checkout.env, process_group=0, **pipes)


def diagnose(folder, status):
    report = json.loads(folder.npuseal("doctor", "--json", status=status).stdout)
    assert report["verdict"] == ("fail" if status else "pass")
    return {check["check"]: check for check in report["checks"]}


def test_a_download_with_the_wrong_hash_is_refused(checkout, channel):
    expected, channel.package = hashlib.sha256(channel.package).hexdigest(), conda_package("6")
    with start_fetch(checkout) as process:
        _, errors = process.communicate()
    assert process.returncode != 0
    assert f"expected SHA-256 {expected}" in errors
    assert "qemu-bubblewrap could not be fetched" in errors
    assert list(Path(checkout.env["NPUSEAL_HOME"]).rglob("bin/tiny")) == []


def test_concurrent_fetches_download_once_and_later_ones_need_no_server(checkout, channel):
    channel.open.clear()
    with start_fetch(checkout) as first:
        assert channel.asked.wait(60)
        with start_fetch(checkout) as second:
            notice = second.stderr.readline()
            channel.open.set()
            folders = {Path(process.communicate()[0].strip()) for process in (first, second)}
    assert "waiting for another build" in notice
    assert channel.requests == ["/channel/linux-64/tiny-1-0.tar.bz2"]
    channel.stop()
    assert folders == {fetch(checkout)}
    assert (folders.pop() / "bin/tiny").read_text() == "1"


@pytest.mark.slow
def test_a_killed_fetch_does_no_harm(checkout, channel):
    channel.open.clear()
    with start_fetch(checkout) as process:
        assert channel.asked.wait(60)
        os.killpg(process.pid, signal.SIGKILL)
    channel.open.set()
    assert (fetch(checkout) / "bin/tiny").read_text() == "1"
    diagnose(checkout, status=0)


def test_a_fetch_waits_for_the_conan_that_a_killed_one_left_running(checkout, channel):
    channel.open.clear()
    with start_fetch(checkout) as killed:
        assert channel.asked.wait(60)
        killed.kill()
        killed.wait()
        with start_fetch(checkout) as second:
            notice = second.stderr.readline()
            channel.open.set()
            folder = Path(second.communicate()[0].strip())
    assert "waiting for another build" in notice
    assert (folder / "bin/tiny").read_text() == "1"
    assert len(channel.requests) == 1


@pytest.mark.slow
def test_an_altered_program_is_refused_until_it_is_fetched_again(checkout):
    folder = fetch(checkout)
    program = folder / "bin/tiny"
    before = program.stat()
    program.write_text("2")
    os.utime(program, ns=(before.st_atime_ns, before.st_mtime_ns))
    output = checkout.scons("graph=erf_mask", status=1).output
    assert f"{program} is not the file that was fetched" in output
    assert f"Delete {folder}," in output
    shutil.rmtree(folder)
    assert (fetch(checkout) / "bin/tiny").read_text() == "1"


@pytest.mark.slow
def test_a_changed_lock_changes_the_pin_and_fetches_anew(checkout, channel):
    old_pin, old = checkout.run(*PIN).stdout, fetch(checkout)
    publish(checkout, channel, "2")
    assert checkout.run(*PIN).stdout != old_pin
    assert [(folder / "bin/tiny").read_text() for folder in (old, fetch(checkout))] == ["1", "2"]


@pytest.mark.slow
def test_doctor_finds_a_change_in_any_fetched_file_and_its_fix_works(checkout):
    (fetch(checkout) / "etc/tiny.conf").write_text("altered")
    tools, conan_home = diagnose(checkout, status=1)["tools"], Path(checkout.env["NPUSEAL_HOME"], "conan")
    assert not tools["ok"]
    assert f"Delete {conan_home};" in tools["fix"]
    shutil.rmtree(conan_home)
    assert (fetch(checkout) / "etc/tiny.conf").read_text() == "settings"


def test_doctor_names_a_home_that_cannot_be_used(project):
    output = project.npuseal("doctor", env={"NPUSEAL_HOME": str(project.write("file", ""))}, status=1).stdout
    assert "FAIL  home" in output
    assert "Set NPUSEAL_HOME" in output


@pytest.mark.slow
def test_doctor_passes_where_a_build_does(built):
    checks = diagnose(built, status=0)
    assert "every file is as it was fetched" in checks["tools"]["found"]
    assert "QEMU starts" in checks["sandbox"]["found"]
