"""A bundle is never older than what it is made from, and a build touches nothing outside its project."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from bundles import flipped
from graphs import ERF_MASK, npy
from npuseal.build.build import Build
from npuseal.build.options import Options
from npuseal.build.stages import STAGES
from npuseal.build.step import Step
from npuseal.errors import InputError
from npuseal.project import Project
from projects import Folder, stages_run

RELU = ERF_MASK.replace("op: Erf", "op: Relu")
OFFSET = """
inputs:
  x: {dtype: uint8, shape: [8], scale: 0.5, zero_point: 0}
constants:
  w: {file: w.npy, dtype: uint8, shape: [8], scale: 0.5, zero_point: 0}
nodes:
  - {op: Add, inputs: [x, w], outputs: {y: {dtype: uint8, scale: 1.0, zero_point: 0}}}
outputs: [y]
"""


def sealed_graph(project, name):
    return Project(project.root).verified(project.bundle(name)).bundle.graph


@pytest.mark.slow
def test_an_edit_during_a_build_is_not_believed_once_it_is_undone(project, tmp_path):
    other = Folder.create(tmp_path / "other")
    graph = project.write("graphs/b/graph.yaml.j2", ERF_MASK)
    other.write("graphs/b/graph.yaml.j2", ERF_MASK)
    arguments = ["graph=erf_mask,b", f"cache={tmp_path / 'cache'}", "-j1"]
    command, environment = [sys.executable, "-um", "SCons", "-Q", *arguments], os.environ | project.env
    with subprocess.Popen(command, cwd=project.root, env=environment, stdout=subprocess.PIPE) as build:
        assert b"erf_mask" in build.stdout.readline()
        graph.write_text(RELU)
        build.communicate(timeout=300)
    assert sealed_graph(project, "b").nodes[0].op == "Relu"
    graph.write_text(ERF_MASK)
    for each in (other, project):
        each.scons(*arguments)
        assert sealed_graph(each, "b").nodes[0].op == "Erf"


def test_an_edit_that_is_undone_while_a_stage_runs_is_noticed(project):
    def work(build):
        graph.write_text(RELU)
        STAGES[0].work(build)
        graph.write_text(ERF_MASK)

    graph = project.write("graphs/b/graph.yaml.j2", ERF_MASK)
    step = Step(Build(Project(project.root), Options(), "sim", "b"), replace(STAGES[0], work=work))
    with pytest.raises(InputError, match=r"graphs/b/graph\.yaml\.j2 changed while it was in use"):
        step.run(step.inputs())
    assert not step.is_current(step.inputs())


def test_weights_that_a_rule_makes_are_made_first(project):
    rule = 'Command("graphs/offset/w.npy", "trained.npy", Copy("$TARGET", "$SOURCE"))\n'
    project.write("SConstruct", (project / "SConstruct").read_text() + rule)
    project.write("graphs/offset/graph.yaml.j2", OFFSET)
    for code in (3, 7):
        project.write("trained.npy", npy(np.full(8, code, np.uint8)))
        project.scons("graph=offset")
        assert sealed_graph(project, "offset").by_name["w"].codes.tolist() == [code] * 8


@pytest.mark.parametrize(
    ("name", "harm", "stages"),
    [
        ("dist/erf_mask-sim.tar", lambda data: data[:9000], ["seal"]),
        ("dist/erf_mask-sim.tar", lambda data: flipped(data, 9000), ["seal"]),
        ("build/sim/erf_mask/graph.nb", lambda data: flipped(data, 5000), ["repack"]),
        ("build/sim/erf_mask/qualification.json", lambda data: data.replace(b"simulator", b"device"), ["qualify"]),
    ],
)
def test_a_file_that_was_changed_after_it_was_built_is_built_again(rebuilt, built, name, harm, stages):
    good, times = (rebuilt / name).read_bytes(), (rebuilt / name).stat()
    os.utime(rebuilt.write(name, harm(good)), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert stages_run(rebuilt.scons("graph=erf_mask")) == stages
    assert ((rebuilt / name).read_bytes(), rebuilt.digest()) == (good, built.digest())


def test_a_dollar_in_a_path_is_only_a_character(built, tmp_path):
    neighbour, project = Folder(shutil.copytree(built.root, tmp_path / "cost")), Folder.create(tmp_path / "cost$HOME")
    project.scons("graph=erf_mask", "cache=a$HOME")
    assert project.digest() == built.digest()
    assert any((project / "a$HOME").iterdir())
    project.scons("-c")
    assert (project.bundle().exists(), neighbour.digest()) == (False, built.digest())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cost", "cost$HOME"]


@pytest.mark.parametrize(
    ("options", "then", "reason"),
    [
        ("size=8k", "true", "No space left"),
        ("size=200k", "true", "No space left"),
        ("size=8k", "mount -o remount,ro .", "Read-only file system"),
    ],
)
def test_a_folder_that_takes_no_more_is_an_error_without_a_traceback(project, options, then, reason):
    mount = f"mkdir small; mount -t tmpfs -o {options} none small; cp SConstruct small; cd small; {then}"
    script = f"{mount}; {sys.executable} -m SCons -Q graph=erf_mask"
    assert reason in project.run("unshare", "-Urm", "sh", "-ec", script, status=2).stderr


def test_configure_may_be_called_twice(rebuilt):
    more = 'configure([("graph", "erf_mask")])\nconfigure([("graph", "erf_mask"), ("target", "imx8mp")])\n'
    rebuilt.write("SConstruct", (rebuilt / "SConstruct").read_text() + more)
    assert "Sealed dist/erf_mask-imx8mp.tar" in rebuilt.scons("graph=erf_mask", timeout=120).stdout


@pytest.mark.parametrize("change", ["tolerance", "vectors", "policy"])
def test_what_does_not_change_the_nbg_does_not_compile_it_again(rebuilt, change):
    rebuilt.edit("graphs/erf_mask/graph.yaml.j2", "tolerance: 0", f"tolerance: {int(change == 'tolerance')}")
    if change == "vectors":
        (rebuilt / "graphs/erf_mask/vectors").mkdir()
        np.savez(rebuilt / "graphs/erf_mask/vectors/mine.npz", x=np.full(481, 9, np.uint8))
    if change == "policy":
        rebuilt.write("policy/compile.toml", 'extends = "compile"\n')
    stages = stages_run(rebuilt.scons("graph=erf_mask"))
    assert "compile" not in stages
    assert ("seal" in stages, "qualify" in stages) == (True, change != "policy")
