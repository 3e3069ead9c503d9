"""The pure side of live devices: URLs, what a survey says, a profile's checks, and the file of pins."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuseal.devices.probe import format_baseline
from npuseal.devices.survey import parse_survey
from npuseal.devices.transport import transport_for
from npuseal.errors import InputError, NpusealError
from npuseal.project import Project
from npuseal.schema import validate
from npuseal.targets.profile import DeviceNode, Profile, Survey, changes, preflight, with_baseline
from npuseal.targets.target import parse_target
from projects import REPOSITORY

PROJECT = Project(REPOSITORY)
WAVE = PROJECT.target("wave")
BOARD = Survey(
    machine="aarch64",
    kernel="5.4.0 #1 SMP",
    user=0,
    serial="A1",
    node=DeviceNode(mode="crw-rw----", major=199, minor=0, accessible=True),
    parameters={"recovery": "0"},
    libraries={"/usr/lib/libGAL.so": "a" * 64},
    alerts=("old", "older"),
)
KEYS = ("machine", "kernel", "user", "node", "temperature", "free", "marker", "sdk_dir", "log", "driver", "library")


def checks(problems):
    return [problem.check for problem in problems]


def test_the_wave_needs_pins_that_a_probe_gives():
    assert WAVE.device.missing_baseline == ["serial", "kernel", "minor", "parameters", "libraries"]
    profile = with_baseline(WAVE.device, BOARD)
    assert (profile.missing_baseline, checks(preflight(profile, BOARD, {}))) == ([], [])


def test_a_probe_does_not_relax_the_major():
    other = BOARD.model_copy(update={"node": BOARD.node.model_copy(update={"major": 10})})
    assert checks(preflight(with_baseline(WAVE.device, other), other, {})) == ["major"]


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ({"machine": "armv7l"}, "machine"),
        ({"hidden_processes": 3}, "holders"),
        ({"parameters": {"recovery": "0", "new": "1"}}, "parameter new"),
        ({"libraries": {}}, "library /usr/lib/libGAL.so"),
        ({"serial": None}, "serial"),
    ],
)
def test_preflight_refuses(change, check):
    assert checks(preflight(with_baseline(WAVE.device, BOARD), BOARD.model_copy(update=change), {})) == [check]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"boot_id": "another"}, ["boot_id"]),
        ({"tainted": "128"}, ["tainted"]),
        ({"present": ("/lib/libCLC.so",)}, ["absent"]),
        ({"alerts": None}, ["kernel log"]),
        ({"alerts": ("old", "older", "old")}, ["kernel alert"]),
        ({"alerts": ("old",), "temperature": {"npu": 90.0}}, []),
    ],
)
def test_health(change, expected):
    assert checks(changes(WAVE.device, BOARD, BOARD.model_copy(update=change))) == expected


def test_either_sign_of_the_virtual_device_is_enough():
    assert BOARD.origin == "device"
    for change in ({"machine": "x86_64"}, {"simulator_files": ("/lib64/libtim-vx.so",)}):
        assert BOARD.model_copy(update=change).origin == "simulator"


@pytest.mark.parametrize("fields", [{"absent": ["lib/x"]}, {"node": "/dev/a\nb"}, {"environment": {"-i": ""}}])
def test_a_profile_refuses_what_a_shell_could_misread(fields):
    with pytest.raises(InputError):
        validate(Profile, fields, "board.toml")


@pytest.mark.parametrize("url", ["adb://", "usb://1", "ssh://a b", "ssh://h:65536", "ssh://h/x", "ssh://-oA=b", "h"])
def test_bad_urls(url):
    with pytest.raises(InputError, match="adb://SERIAL"):
        transport_for(url)


def test_a_host_is_never_an_option():
    assert transport_for("ssh://-V").arguments == ["--", "-V"]
    assert transport_for("ssh://me@[fe80::1%usb0]:22").arguments == ["-l", "me", "-p", "22", "--", "fe80::1%usb0"]


@given(st.lists(st.tuples(st.sampled_from(KEYS), st.text(), st.text())), st.binary())
def test_any_survey_is_read_or_refused(rows, noise):
    text = "\n".join(map("\t".join, [("machine", "", "m"), ("kernel", "", "k"), ("user", "", "0"), *rows]))
    with contextlib.suppress(NpusealError):
        assert parse_survey(text.encode() + b"\n" + noise, "adb://1").machine == "m"


@given(st.sampled_from(sorted(PROJECT.targets())), st.text(), st.dictionaries(st.text(), st.text(), max_size=3))
def test_a_file_of_pins_is_the_same_target_whatever_the_device_said(name, kernel, parameters):
    target, seen = PROJECT.target(name), BOARD.model_copy(update={"kernel": kernel, "parameters": parameters})
    profile = with_baseline(target.device, seen)
    written = parse_target(name, format_baseline("adb://1", target, profile, seen).encode(), "pins.toml")
    assert written.model_dump() == target.model_copy(update={"device": profile}).model_dump()


def test_a_file_of_pins_keeps_hexadecimal_and_cannot_drive_a_terminal():
    text = '"\n\x1b[2J\x9b2J\u202e\\'
    seen = BOARD.model_copy(update={"kernel": text, "parameters": {text: text}})
    written = format_baseline("adb://1", WAVE, with_baseline(WAVE.device, seen), seen)
    assert written.replace("\n", "").isprintable()
    assert parse_target("wave", written.encode(), "pins.toml").device.parameters == {text: text}
    assert f"customer_id = {WAVE.chip.customer_id:#010x}\n" in written
    assert f"nbg_versions = [{WAVE.nbg_versions[0]:#010x}" in written
