"""-v and -vv."""

import json
import logging
import os
import shutil
import sys

import click
import pytest
from click.testing import CliRunner

from npuseal.cli import commands
from npuseal.startup import configure_logging

BUNDLE = "dist/erf_mask-sim.tar"


@pytest.fixture(autouse=True)
def quiet_afterwards():
    yield
    configure_logging(0)


@pytest.fixture
def sealed(built, project):
    (project / "dist").mkdir()
    shutil.copy(built.bundle(), project.bundle())
    return project


def names_of(group, ctx, path=()):
    for name in group.list_commands(ctx):
        command = group.get_command(ctx, name)
        yield (*path, name)
        if isinstance(command, click.Group):
            yield from names_of(command, ctx, (*path, name))


def test_every_command_and_subcommand_takes_it():
    for names in set(names_of(commands, click.Context(commands))) - {("build",)}:
        assert CliRunner().invoke(commands, [*names, "--help"]).stdout.count("--verbose") == 1, names


def test_it_goes_before_or_after_the_command_and_leaves_standard_output_alone(built):
    quiet = built.npuseal("verify", BUNDLE, "--json")
    assert quiet.stderr == ""
    for arguments in (("-v", "verify", BUNDLE, "--json"), ("verify", BUNDLE, "--json", "-v")):
        result = built.npuseal(*arguments)
        assert (result.stdout, result.stderr) == (quiet.stdout, f"npuseal.project: verifying {BUNDLE}\n")


def test_a_second_v_adds_command_lines(sealed):
    steps = sealed.npuseal("run", "-v", BUNDLE, "qualify").stderr
    assert "running bin/run qualify on the vendor's simulator" in steps
    assert "--unshare-net" not in steps
    assert "--unshare-net" in sealed.npuseal("-v", "run", "-v", BUNDLE, "qualify").stderr


@pytest.mark.slow
def test_approving_publishing_and_auditing_log_their_steps(sealed):
    sealed.npuseal("keygen", "--out", "k")
    assert "writing" in sealed.npuseal("trust", "add", "k.pub", "-v").stderr
    assert f"signing {sealed.digest()}" in sealed.npuseal("approve", "-v", BUNDLE, "--key", "k.key").stderr
    sealed.npuseal("image", "new", "root")
    assert "checking the approval" in sealed.npuseal("publish", "-v", BUNDLE, "--image", "root").stderr
    audited = sealed.npuseal("audit", "-v", "root", "--json")
    assert "checking that bin/run of erf_mask would load" in audited.stderr
    assert json.loads(audited.stdout)["verdict"] == "pass"


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("build graph=a", "graph=a"),
        ("build -v graph=a", "verbose=1 graph=a"),
        ("-v build graph=a", "verbose=1 graph=a"),
        ("build graph=a -vv -j 2", "verbose=2 graph=a -j 2"),
        ("-vv build --verbose", "verbose=2"),
        ("build -Cvendor --version", "-Cvendor --version"),
    ],
)
def test_build_turns_it_into_an_argument_for_scons(project, monkeypatch, given, passed):
    started = []
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(os, "execv", lambda _, words: started.extend(words))
    CliRunner().invoke(commands, given, catch_exceptions=False)
    assert started == [sys.executable, "-P", "-m", "SCons", "-Q", "-D", *passed.split()]


def test_a_line_cannot_drive_the_terminal(capsys):
    configure_logging(1)
    logging.getLogger("npuseal.test").info("reading %s", "\x1b[2J")
    assert capsys.readouterr().err == "npuseal.test: reading \\x1b[2J\n"


def test_after_a_calibration_each_line_is_still_logged_once(project):
    script = """
import logging
from models import imported, small_cnn
from npuseal.startup import configure_logging

configure_logging(1)
model, samples = small_cnn()
imported(model, samples={"image": samples})
logging.getLogger("npuseal.test").info("afterwards")
"""
    result = project.run(sys.executable, "-c", script, env={"PYTHONPATH": os.pathsep.join(sys.path)})
    assert result.stderr.count("afterwards") == 1
