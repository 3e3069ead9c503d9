"""The SCons adapter. It declares the stages; their code is imported only when one has to run."""

import atexit
import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from SCons import Script
from SCons.Errors import BuildError

from npuseal import files
from npuseal.build.layout import Layout, Stage, own_code, stages
from npuseal.build.options import Options, describe_options, parse_options
from npuseal.errors import InputError, NpusealError
from npuseal.project import Project
from npuseal.startup import hurry
from npuseal.tools import Tool, require


class StageError(BuildError):  # type: ignore[misc]
    """A stage ended in one of our own errors, having written nothing that SCons does not know of."""

    # SCons sets every failure's exit status to 2; ours tells refused from blocked.
    exitstatus = property(lambda self: self.status, lambda _self, _value: None)


def configure(arguments: Iterable[tuple[str, str]]) -> None:
    hurry()
    project = Project(Path(Script.Dir("#").abspath))
    Script.DefaultEnvironment(tools=[])  # no host compiler can be picked up
    if Script.GetOption("help"):
        Script.Help(describe_options(project))
        return
    try:
        _declare(project, _options(project, arguments))
    except (NpusealError, OSError) as failure:
        error = failure if isinstance(failure, NpusealError) else InputError(str(failure))
        sys.stderr.write(f"npuseal: {error.verdict}: {error}\n")
        Script.Exit(error.exit_status)


def _options(project: Project, arguments: Iterable[tuple[str, str]]) -> Options:
    options = parse_options(arguments, project)
    if options.graphs:
        return options
    if Script.GetOption("clean"):
        return parse_options({"target": "all", **dict(arguments), "graph": "all"}.items(), project)
    raise InputError("say what to build, with graph=NAME", describe_options(project))


def _declare(project: Project, options: Options) -> None:
    unfinished = _take_build_folder(project.root / "build")
    for tool in Tool:
        if tool.receipt.exists() and not Script.GetOption("clean"):
            require(tool)  # refuses one that was altered, even if there is nothing to build
    environment = Script.Environment(tools=[], ENV={})
    for target in options.targets:
        for graph in options.graphs:
            layout = Layout(project.root, target, graph)
            for stage in stages(project, options, layout):
                reads = [environment.File(str(layout.folder / name)) for name in stage.reads]
                writes = [environment.File(str(layout.folder / name)) for name in stage.writes]
                action = _action(project, options, layout, stage, unfinished)
                environment.Command(writes, [*reads, environment.Value(repr((own_code(), stage.settings)))], action)
            bundle = environment.File(str(layout.bundle))
            environment.Precious(bundle)  # a failed build leaves the last good bundle as it was
            environment.Clean(bundle, environment.Dir(str(layout.folder)))
            environment.Default(bundle)


def _take_build_folder(folder: Path) -> Path:
    """Keep other builds out until this process ends. Returns the mark that a running stage must leave.

    SCons writes its records only at the end. After a kill they describe files that have since been
    replaced, so a mark left behind means that they cannot be trusted.
    """
    held = contextlib.ExitStack()
    held.enter_context(files.locked(folder / ".lock", "waiting for another build in this folder"))
    unfinished, records = folder / ".unfinished", folder / ".sconsign"
    if unfinished.exists():
        records.with_name(".sconsign.dblite").unlink(missing_ok=True)
    Script.SConsignFile(str(records))

    @atexit.register
    def release() -> None:
        if all(isinstance(failure, StageError) for failure in Script.GetBuildFailures()):
            unfinished.unlink(missing_ok=True)
        held.close()

    return unfinished


def _action(project: Project, options: Options, layout: Layout, stage: Stage, unfinished: Path) -> Any:  # noqa: ANN401
    def run() -> None:
        from npuseal.build.stages import Stages

        unfinished.touch()
        try:
            summary = getattr(Stages(project, options, layout), stage.method)()
        except (NpusealError, OSError) as failure:
            error = failure if isinstance(failure, NpusealError) else InputError(str(failure))
            stale = f"\n{project.show(layout.bundle)} is from an earlier build." if layout.bundle.exists() else ""
            text = f"{error.verdict}: {error}{stale}"
            raise StageError(errstr=text, status=error.exit_status) from None
        sys.stdout.write(f"{summary}\n" if summary else "")

    return Script.Action(_Call(run), f"{stage.label:8}$TARGET")


class _Call:
    """An action with a constant signature. SCons would otherwise hash a closure, this checkout's path included."""

    def __init__(self, function: Any) -> None:  # noqa: ANN401
        self._function = function

    def __call__(self, target: object, source: object, env: object) -> None:  # noqa: ARG002
        self._function()

    def get_contents(self, *_: object) -> bytes:
        return b"npuseal"
