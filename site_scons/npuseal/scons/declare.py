"""Turn builds into SCons's nodes. A stage's code is imported only when it has to run.

SCons misses a change in a function that an action calls, so npuseal's own code is an input of every stage. It expands
`$` in a path, so nodes come from the file system, and never through an environment.
"""

import atexit
import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from SCons import Script
from SCons.Errors import BuildError
from SCons.Node import FS, executed, up_to_date
from SCons.Scanner import ScannerBase

from npuseal import files
from npuseal.build.build import Build
from npuseal.build.options import Options
from npuseal.build.stages import stages_of
from npuseal.build.step import Inputs, Step
from npuseal.errors import FAILURES, InputError, NpusealError, to_npuseal_error
from npuseal.project import Project, files_under
from npuseal.startup import tune_startup
from npuseal.text import printable
from npuseal.tools import Tool, require

logger = logging.getLogger(__name__)

Node = Any  # SCons has no types
Work = Callable[[], str | None]  # returns what to tell the user
MAX_DEFAULT_JOBS = 8
BUILT = {executed, up_to_date}


class StageError(BuildError):  # type: ignore[misc]
    # SCons sets every failure's exit status to 2; ours tells refused from blocked.
    exitstatus = property(lambda self: self.status, lambda _self, _value: None)


@contextlib.contextmanager
def exiting() -> Iterator[None]:
    """For a mistake that is found while the SConstruct is read."""
    try:
        yield
    except FAILURES as failure:
        error = to_npuseal_error(failure)
        sys.stderr.write(printable(f"npuseal: {error.verdict}: {error}\n"))
        Script.Exit(error.exit_status)


def node_of(path: Path) -> Node:
    """Not env.File, which would expand a $ in the path."""
    return FS.get_default_fs().File(str(path))


class Session:
    """All that npuseal declares in one run of SCons."""

    def __init__(self) -> None:
        tune_startup()
        if Script.GetOption("num_jobs") == 1:  # a -j on the command line beats this
            Script.SetOption("num_jobs", min(len(os.sched_getaffinity(0)), MAX_DEFAULT_JOBS))
        self.project = Project(Path(FS.get_default_fs().Top.abspath))
        self.environment = Script.Environment(tools=[], ENV={})  # no host compiler can be picked up
        self._builds: dict[Path, Build] = {}  # by bundle
        self._is_locked = False
        self._run: Callable[[Work], str | None] = lambda work: work()

    def take_build_folder(self) -> Path:
        """Keep other builds out until this process ends."""
        folder = self.project.root / "build"
        if not self._is_locked:
            held = contextlib.ExitStack()
            held.enter_context(files.locked(folder / ".lock", "waiting for another build in this folder"))
            atexit.register(held.close)
            self._is_locked = True
            for tool in Tool:
                if tool.receipt.exists() and not Script.GetOption("clean"):
                    require(tool)  # refuses one that was altered, even if there is nothing to build
        return folder

    def bundle(self, build: Build, variant_folder: Path | None = None) -> Node:
        """`variant_folder` is where rules make files for the graph's folder, if they do not write into that."""
        self.take_build_folder()
        bundle = node_of(build.bundle)
        if (earlier := self._builds.setdefault(build.bundle, build)) is not build:
            if _essence(earlier) != _essence(build):
                found = f"{self.project.show(build.bundle)} is asked for twice, with different settings"
                raise InputError(found, "Give one of them another name=.")
            return bundle
        if len(self._builds) == 2 and Script.GetOption("num_jobs") > 1:
            from npuseal.scons.workers import start_workers

            self._run = start_workers(Script.GetOption("num_jobs"))
        for stage in stages_of(build):
            _Declared(Step(build, stage), self, variant_folder).declare()
        self.environment.Precious(bundle)  # a failed build leaves the last good bundle as it was
        self.environment.Clean(bundle, FS.get_default_fs().Dir(str(build.folder)))
        return bundle

    def publish(self, alias: str, bundles: Sequence[Node], options: Options) -> Node:
        work = partial(_publish, self.project, options, [Path(each.abspath) for each in bundles])
        return self.environment.AlwaysBuild(self.environment.Alias(alias, list(bundles), action_of(work)))[0]

    def run(self, work: Work) -> str | None:
        """In a worker process, where there are several builds: half of a stage's time is Python's."""
        return self._run(work)


@functools.cache
def session() -> Session:
    return Session()


def action_of(work: Work, line: str | None = None, bundle: Path | None = None) -> Node:
    return Script.Action(_Action(work, bundle), (lambda *_: line) if line else None)


class _Action:
    def __init__(self, work: Work, bundle: Path | None) -> None:
        self._work, self._bundle = work, bundle

    def __call__(self, target: object, source: object, env: object) -> None:  # noqa: ARG002
        try:
            summary = self._work()
        except FAILURES as failure:
            error = to_npuseal_error(failure)
            text = f"{error.verdict}: {error}"
            if self._bundle and self._bundle.exists():
                text += f"\ndist/{self._bundle.name} is from an earlier build."
            raise StageError(errstr=printable(text), status=error.exit_status) from None
        sys.stdout.write(f"{summary}\n" if summary else "")

    def get_contents(self, *_: object) -> bytes:
        """The action's signature. A step's stamp says all that matters."""
        return b"npuseal"


class _Declared:
    """A step as SCons sees it. Its inputs are hashed once they are built, just before SCons asks about it."""

    def __init__(self, step: Step, owner: Session, variant_folder: Path | None) -> None:
        self.declared, self.owner, self.variant_folder = step, owner, variant_folder
        self._is_current: bool | None = None

    def declare(self) -> None:
        step, build, stage = self.declared, self.declared.build, self.declared.stage
        environment = self.owner.environment.Clone()
        environment.Decider(self.has_changed)
        environment.CacheDir(None)
        writes = [node_of(path) for path in (*step.writes, step.stamp)]
        if (cache := build.options.cache) and stage.is_shared(build):
            from npuseal.scons.cache import CheckedCache

            environment.CacheDir(str(cache).replace("$", "$$"), CheckedCache)
            for number, node in enumerate(writes):
                node.attributes.cache_key = partial(self.cache_key, number)
        action = action_of(self.run, f"{stage.label:8}{build.project.show(step.writes[0])}", build.bundle)
        reads = [node_of(path) for path in step.paths(stage.reads)]
        scanners = {
            "target_scanner": ScannerBase(self.scan, node_class=None),
            "source_scanner": ScannerBase(lambda *_: []),
        }
        environment.Command(writes, reads, action, **scanners)
        environment.Requires(writes, [node_of(path) for path in step.paths(stage.after)])
        if build.options.verbosity > 1 and stage.label in {"graph", "plan"}:  # they print only when they run
            environment.AlwaysBuild(writes)

    @cached_property
    def step(self) -> Step:
        """Once every rule is known."""
        build, folder = self.declared.build, self.variant_folder
        if folder is None:
            return self.declared
        generated = tuple((build.graph_folder / path.relative_to(folder), path) for path in _targets_under(folder))
        return replace(self.declared, build=replace(build, generated=generated))

    def scan(self, node: Node, *_: object) -> list[Node]:
        """SCons asks once every rule is known, so those that make a source are found wherever they are declared."""
        if node.abspath != str(self.step.writes[0]):
            return []
        with _as_build_error():
            nodes = (FS.get_default_fs().Entry(str(path)) for path in self.step.sources(_files_and_targets))
            return [each.disambiguate() for each in nodes if (each.has_builder() and not each.isdir()) or each.isfile()]

    @cached_property
    def inputs(self) -> Inputs:
        with _as_build_error():
            return self.step.inputs()

    def has_changed(self, _source: Node, target: Node, *_: object) -> bool:
        """A scanner of C may ask about our header too early. Hashing then would miss what is still to be built."""
        if self._is_current is None:
            if any(each.has_builder() and each.get_state() not in BUILT for each in target.children(scan=False)):
                return True
            self._is_current = self.step.is_current(self.inputs)
        return not self._is_current

    def cache_key(self, number: int) -> str:
        return f"{self.inputs.signature} {number}"

    def run(self) -> str | None:
        return self.owner.run(partial(_run_step, self.step, self.inputs))


@contextlib.contextmanager
def _as_build_error() -> Iterator[None]:
    try:
        yield
    except NpusealError as error:
        raise StageError(errstr=printable(f"{error.verdict}: {error}"), status=error.exit_status) from None


def _files_and_targets(folder: Path) -> list[Path]:
    return sorted({*files_under(folder), *_targets_under(folder)})


def _targets_under(folder: Path) -> list[Path]:
    found, waiting = [], [FS.get_default_fs().Dir(str(folder))]
    while waiting:
        for name, node in waiting.pop().entries.items():
            if isinstance(node, FS.Dir):
                waiting += [] if name.startswith(".") else [node]
            elif node.has_builder():
                found.append(Path(node.abspath))
    return sorted(found)


def _essence(build: Build) -> Build:
    """Without what only says which other builds there are."""
    return replace(build, options=replace(build.options, graphs=(), targets=()))


def _run_step(step: Step, inputs: Inputs) -> str | None:
    from npuseal.progress import showing_progress

    build = step.build
    logger.info("%s for %s: %s", build.graph_name, build.target_name, step.stage.work.__name__.replace("_", " "))
    with showing_progress(f"{step.stage.label} of {build.graph_name} for {build.target_name}"):
        return step.run(inputs)


def _publish(project: Project, options: Options, bundles: list[Path]) -> str:
    from npuseal.publish import DEFAULT_PREFIX
    from npuseal.publish.commands import publish
    from npuseal.publish.place import Place

    assert options.image is not None  # noqa: S101 - or nothing is published
    place = Place(options.image, options.prefix or DEFAULT_PREFIX, options.partition, dict(options.mounts))
    return publish(
        project, bundles, place, trust_file=options.trust, accept=options.accept, sandbox=options.sandbox
    ).describe()
