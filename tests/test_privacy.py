"""No command opens a connection, or writes outside the project and npuseal's own folder."""

import os
import re
import shlex
import sys

import numpy as np
import onnx
import pytest

from models import small_cnn
from npuseal.project import home
from tflite_files import small_classifier

COMMANDS = """
npuseal import m.tflite --name m
SCons -Q model=cnn.onnx calibrate=d.npz
npuseal evaluate dist/cnn-sim.tar --model cnn.onnx --data d.npz
npuseal onnx audit cnn.onnx --target sim
npuseal run dist/cnn-sim.tar qualify
npuseal report dist/cnn-sim.tar -o report.html
npuseal keygen --out k
npuseal trust add k.pub
npuseal approve dist/cnn-sim.tar --key k.key
npuseal image new root
npuseal publish dist/cnn-sim.tar --image root
npuseal audit root
"""


def traces_of(project, folder, script):
    """Run it where there is no network. Returns how many packets it tried to send, and what it left at home."""
    folder.mkdir()
    env = {"HOME": str(folder), "TMPDIR": str(folder), "NPUSEAL_HOME": str(home()), "ORT_DISABLE_TELEMETRY": ""}
    env |= {name: str(folder) for name in os.environ if name.startswith("XDG_")}
    namespace = ("unshare", "-Un", "--map-user=1000", "--map-group=1000", "sh", "-ec")
    printed = project.run(*namespace, f"{{\n{script}\n}} >&2; cat /proc/net/snmp /proc/net/snmp6", env=env).stdout
    counters = dict(zip(*(line.split() for line in printed.splitlines()[:2]), strict=True))
    attempts = int(counters["OutNoRoutes"]) + sum(map(int, re.findall(r"Ip6OutNoRoutes\s+(\d+)", printed)))
    return attempts, [path.name for path in folder.rglob("*")]


@pytest.mark.slow
@pytest.mark.usefixtures("built")
def test_no_command_opens_a_connection_or_writes_at_home(project, tmp_path):
    model, samples = small_cnn()
    onnx.save(model, project / "cnn.onnx")
    np.savez(project / "d.npz", image=samples)
    project.write("m.tflite", small_classifier())
    python = shlex.quote(sys.executable)
    script = "\n".join(f"{python} -m {line}" for line in COMMANDS.strip().splitlines())
    assert traces_of(project, tmp_path / "home", script) == (0, [])


def test_a_connection_and_a_file_would_be_seen(project, tmp_path):
    code = "import socket; socket.socket().connect_ex(('127.0.0.1', 9))"
    script = f"{shlex.join([sys.executable, '-c', code])}; touch ~/id"
    assert traces_of(project, tmp_path / "home", script) == (1, ["id"])
