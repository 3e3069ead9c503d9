"""A stand-in for a board: a real adbd, sshd and Dropbear, in a root file system that holds the virtual device.

The servers, the adb server and every client share a network namespace that has only its own loopback. /sys, the
kernel's log and /dev/galcore are plain files and a link, which a test may change. To use it:

    from standins import standin, standin_root

    def test_it(standin, project):
        standin.folder(project).scons("graph=erf_mask", "target=standin", f"device={standin.urls['ssh']}")
"""

import contextlib
import ctypes
import errno
import multiprocessing
import os
import re
import shlex
import shutil
import socket
import struct
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import adbutils
import pytest

from npuseal.devices.virtual import QEMU, simulator_settings
from npuseal.project import Project, home
from npuseal.targets.target import parse_target
from npuseal.tools import Tool, require
from projects import REPOSITORY, Folder

SERVERS = home() / "standins"  # .ci/standins unpacks them
LIBRARIES = f"{SERVERS}/usr/lib/x86_64-linux-gnu:{SERVERS}/usr/lib/x86_64-linux-gnu/android"
ADB_SERVER_PORT, ADBD_PORT, SSH_PORT, DROPBEAR_PORT = 6037, 6555, 6022, 6023
URLS = {"adb": f"adb://127.0.0.1:{ADBD_PORT}", "ssh": "ssh://board"}
DROPBEAR = f"ssh://board:{DROPBEAR_PORT}"
PARAMETERS = "sys/module/galcore/parameters"
PROFILE = """
[device]
node = "/dev/galcore"
major = 1
minor = 7
exclusive = true
needs_kernel_log = true
absent = ["/lib/libCLC.so", "/usr/lib/libCLC.so"]
serial = "STANDIN-1"
parameters = { recovery = "0", showArgs = "1" }
"""
FILES = {
    "etc/passwd": "user:x:1000:1000::/:/bin/sh\n",
    "etc/group": "user:x:1000:\n",
    "etc/sshd_config": f"ListenAddress 127.0.0.1:{SSH_PORT}\nHostKey /etc/key\nAuthorizedKeysFile /etc/key.pub\n"
    "StrictModes no\nPasswordAuthentication no\nPidFile none\nKexAlgorithms curve25519-sha256\n",
    "sys/devices/soc0/serial_number": "STANDIN-1\n",
    "sys/class/thermal/thermal_zone0/type": "npu\n",
    "sys/class/thermal/thermal_zone0/temp": "41500\n",
    f"{PARAMETERS}/recovery": "0\n",
    f"{PARAMETERS}/showArgs": "1\n",
    "var/kernel.log": "[    1.0] Galcore version 6.4.19.5.946407\n[    2.0] WARNING: an old alert\n",
    "usr/lib/libGAL.so": "\0$VERSION$6.4.19:946407$\0",
    "bin/dmesg": "#!/bin/sh\nexec cat /var/kernel.log\n",
}
# ELF64, little-endian, an executable or a shared object, for AArch64.
BINFMT = r":aarch64:M:16:\x02\x00\xb7\x00:\xfe\xff\xff\xff:/bin/aarch64:"


def no_vsock():
    """A seccomp filter. adbd lets anyone in and also listens on vsock, which a network namespace does not confine."""
    load, equal, at_least, answer, allow, refuse = 0x20, 0x15, 0x35, 0x06, 0x7FFF0000, 0x50000 | errno.EAFNOSUPPORT
    steps = [
        (load, 0, 0, 4),
        (equal, 0, 5, 0xC000003E),  # x86-64, or refused
        (load, 0, 0, 0),
        (at_least, 3, 0, 0x40000000),  # x32 is refused
        (equal, 0, 3, 41),  # socket()
        (load, 0, 0, 16),
        (equal, 0, 1, socket.AF_VSOCK),
        (answer, 0, 0, refuse),
        (answer, 0, 0, allow),
    ]
    return b"".join(struct.pack("HBBI", *step) for step in steps)


def age_adbd():
    """For this process, adbd is as before Android 5: it refuses `exec:`, and its `shell:` is a cooked terminal."""
    send = adbutils.AdbConnection.send_command

    def old(connection, command):
        send(connection, re.sub(r"^shell:", "shell,pty:", re.sub(r"^exec:", "unknown:", command)))

    adbutils.AdbConnection.send_command = old


def target_text(profile=PROFILE):
    return (REPOSITORY / "toolchains/targets/sim.toml").read_text() + profile


def target(profile=PROFILE):
    return parse_target("standin", target_text(profile).encode(), "standin.toml")


def put(path, content):
    """Stand-ins share their files by hard links, so a file is replaced and never rewritten."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(0o755)


@dataclass
class StandIn:
    root: Path  # the device's /
    pid: int  # of a process in its user and network namespaces
    env: dict  # for its clients
    urls = URLS

    def write(self, name, content):
        put(self.root / name, content)

    def folder(self, project, *, needs_sandbox=False):
        """The project, with the target `standin`, and with its commands run where they can reach this stand-in."""
        project.write("toolchains/targets/standin.toml", target_text())
        enter = ["nsenter", "--target", self.pid, "--user", "--net", "--preserve-credentials"]
        if needs_sandbox:  # root must leave itself there, and these namespaces have no other user
            enter += ["unshare", "--map-user=nobody", "--map-group=nogroup"]

        class Inside(Folder):
            def run(self, *command, **options):
                return super().run(*enter, *command, **options)

        return Inside(project.root, project.env | self.env)

    def call(self, function):
        """What the function returns or raises in a child process that can reach this stand-in."""

        def child():
            for kind in ("user", "net"):
                if ctypes.CDLL(None).setns(os.open(f"/proc/{self.pid}/ns/{kind}", os.O_RDONLY), 0):
                    os._exit(1)
            os.environ.update(self.env)
            try:
                theirs.send((function(), None))
            except Exception as error:  # noqa: BLE001
                theirs.send((None, error))

        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        theirs.close()
        try:
            assert ours.poll(300)
            result, error = ours.recv()
        finally:
            process.kill()
            process.join()
        if error:
            raise error
        return result


@pytest.fixture(scope="session")
def standin_root(tmp_path_factory, context):
    """The file system that each stand-in starts from."""
    if not (SERVERS / "usr/sbin/dropbear").exists():
        pytest.skip("adbd, sshd and Dropbear are not unpacked; run .ci/standins")
    if missing := [name for name in ("ssh", "ssh-keygen", "ip", "unshare", "nsenter") if not _which(name)]:
        pytest.skip(f"these programs are not installed: {', '.join(missing)}")
    root = tmp_path_factory.mktemp("standin") / "root"
    shutil.copytree(context.simulator_files.root, root)
    for folder in ("bin", "tmp", "dev", "proc", "simulator"):
        (root / folder).mkdir(exist_ok=True)
    if subprocess.run(["unshare", "-Urm", "mount", "-t", "binfmt_misc", "none", root / "tmp"], check=False).returncode:
        pytest.skip("a private binfmt_misc needs user namespaces and Linux 6.7")
    for program in ("bin/busybox", "usr/sbin/adbd", "usr/sbin/sshd", "usr/sbin/dropbear"):
        _install(SERVERS / program, root)
    for name in set(subprocess.check_output([root / "bin/busybox", "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    settings = map("=".join, simulator_settings(Project(REPOSITORY).target("sim"), 2048).items())
    put(root / "bin/aarch64", f'#!/bin/sh\nexec env {shlex.join([*settings, *QEMU])} "$@"\n')
    for name, content in FILES.items():
        put(root / name, content)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / "etc/key"], check=True)
    convert = [SERVERS / "usr/bin/dropbearconvert", "openssh", "dropbear", root / "etc/key", root / "etc/dropbear_key"]
    subprocess.run(convert, env={"LD_LIBRARY_PATH": LIBRARIES}, capture_output=True, check=True)
    put(root / ".ssh/authorized_keys", (root / "etc/key.pub").read_text())
    for path in (root, root / ".ssh"):  # Dropbear trusts no key that a group could have written
        path.chmod(0o755)
    for name in ("null", "full", "urandom", "pts", "ptmx"):
        (root / "dev" / name).symlink_to(f"../nodes/{name}")
    (root / "dev/galcore").symlink_to("full")
    return root


@pytest.fixture
def standin(standin_root, tmp_path_factory, context):
    with started(standin_root, context.simulator_files.simulator, tmp_path_factory.mktemp("board")) as running:
        yield running


@contextlib.contextmanager
def started(template, simulator, folder):
    root = shutil.copytree(template, folder / "root", symlinks=True, copy_function=os.link)
    (folder / "filter").write_bytes(no_vsock())
    put(
        folder / "known_hosts",
        f"[127.0.0.1]:{SSH_PORT},[127.0.0.1]:{DROPBEAR_PORT} {(root / 'etc/key.pub').read_text()}",
    )
    put(
        folder / "ssh_config",
        f'Host board\nHostName 127.0.0.1\nPort {SSH_PORT}\nUser user\nHost *\nIdentityFile "{root}/etc/key"\n'
        f'IdentityAgent none\nUserKnownHostsFile "{folder}/known_hosts"\n',
    )
    # ssh finds its user's configuration through /etc/passwd, whatever $HOME says.
    put(folder / "bin/ssh", f'#!/bin/sh\nexec {shlex.join([_which("ssh"), "-F", f"{folder}/ssh_config"])} "$@"\n')
    env = {
        "PATH": f"{folder}/bin:{os.environ['PATH']}:/usr/sbin:/sbin",
        "ANDROID_ADB_SERVER_HOST": "127.0.0.1",
        "ANDROID_ADB_SERVER_PORT": str(ADB_SERVER_PORT),
    }
    dropbear = f"/bin/dropbear -F -E -s -P /dev/null -r /etc/dropbear_key -p 127.0.0.1:{DROPBEAR_PORT}"
    board = [
        *(require(Tool.QEMU_BUBBLEWRAP) / "bin/bwrap", "--unshare-user", "--uid", 1000, "--gid", 1000),
        *("--unshare-pid", "--as-pid-1", "--cap-drop", "ALL", "--die-with-parent", "--seccomp", 9),
        *("--clearenv", "--setenv", "PATH", "/bin", "--setenv", "ADBD_PORT", ADBD_PORT),
        *("--bind", root, "/", "--ro-bind", simulator, "/simulator", "--proc", "/proc"),
        *("--dev", "/nodes"),  # /dev only links to them, so that a test can change it
        *("/bin/sh", "-c", f"/bin/adbd & /bin/sshd -D -e -f /etc/sshd_config & {dropbear} & wait"),
    ]
    adb = [Path(adbutils.__file__).parent / "binaries/adb", "-L", f"tcp:{ADB_SERVER_PORT}", "nodaemon", "server"]
    # When its input closes, this shell ends, and with it everything in its PID namespace.
    script = f"""set -e
        ip link set lo up
        mkdir binfmt; mount -t binfmt_misc none binfmt; printf %s '{BINFMT}' >binfmt/register
        {shlex.join(map(str, board))} 9<filter >&2 &
        {shlex.join(map(str, adb))} >&2 &
        echo isolated; read _"""
    private = {"HOME": str(folder), "TMPDIR": str(folder), "ADB_MDNS": "0", "ADB_EMU": "0", "ADB_USB": "0"}
    command = ["unshare", "-Urnmpf", "--kill-child", "--mount-proc", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=env | private, stderr=log, **pipes) as process,
    ):
        assert process.stdout.readline() == b"isolated\n", (folder / "log").read_text()
        running = StandIn(root, process.pid, env)
        assert running.call(_attach), (folder / "log").read_text()
        yield running


def _attach():
    deadline = time.monotonic() + 60
    for port in (ADB_SERVER_PORT, ADBD_PORT, SSH_PORT, DROPBEAR_PORT):
        while f":{port:04X} " not in Path("/proc/self/net/tcp").read_text() + Path("/proc/self/net/tcp6").read_text():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return adbutils.AdbClient(socket_timeout=60).connect(URLS["adb"].removeprefix("adb://")).startswith("connected")


def _which(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


def _install(program, root):
    """An x86-64 program and its libraries."""
    env = os.environ | {"LD_LIBRARY_PATH": LIBRARIES}
    listing = subprocess.check_output(["ldd", program], env=env, text=True)
    assert "not found" not in listing, listing
    shutil.copy(program, root / "bin")
    for path in re.findall(r"(/.*) \(0x", listing):
        folder = root / ("lib64" if "ld-linux" in path else "lib/x86_64-linux-gnu")
        folder.mkdir(exist_ok=True)
        shutil.copy(path, folder)
