"""The SCons adapter. It declares the stages; their code is imported only when one has to run."""

import atexit
import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from SCons import Script
from SCons.Errors import BuildError

from npuseal import files
from npuseal.build.build import Build
from npuseal.build.options import Options, describe_options, parse_options
from npuseal.build.signatures import own_code
from npuseal.build.stages import Work, stages_of, written
from npuseal.errors import InputError, NpusealError, to_npuseal_error
from npuseal.project import Project
from npuseal.startup import configure_logging, tune_startup
from npuseal.text import printable
from npuseal.tools import Tool, require

logger = logging.getLogger(__name__)


class StageError(BuildError):  # type: ignore[misc]
    """A stage ended in one of our own errors, having written nothing that SCons does not know of."""

    # SCons sets every failure's exit status to 2; ours tells refused from blocked.
    exitstatus = property(lambda self: self.status, lambda _self, _value: None)


def configure(arguments: Iterable[tuple[str, str]]) -> None:
    tune_startup()
    project = Project(Path(Script.Dir("#").abspath))
    Script.DefaultEnvironment(tools=[])  # no host compiler can be picked up
    if Script.GetOption("help"):
        Script.Help(describe_options(project))
        return
    try:
        _declare(project, _options(project, arguments))
    except (NpusealError, OSError) as failure:
        error = to_npuseal_error(failure)
        sys.stderr.write(f"npuseal: {error.verdict}: {error}\n")
        Script.Exit(error.exit_status)


def _options(project: Project, arguments: Iterable[tuple[str, str]]) -> Options:
    options = parse_options(arguments, project, Path(Script.GetLaunchDir()))
    if ("publish" in Script.COMMAND_LINE_TARGETS) != (options.image is not None):
        raise InputError("`publish` and image= go together", "Such as: scons publish graph=erf_mask image=rootfs")
    configure_logging(options.verbosity)
    if options.names:
        return options
    if Script.GetOption("clean"):
        return parse_options({"target": "all", **dict(arguments), "graph": "all"}.items(), project, project.root)
    raise InputError("say what to build, with graph=NAME or model=FILE", describe_options(project))


def _declare(project: Project, options: Options) -> None:
    unfinished = _take_build_folder(project.root / "build")
    for tool in Tool:
        if tool.receipt.exists() and not Script.GetOption("clean"):
            require(tool)  # refuses one that was altered, even if there is nothing to build
    environment = Script.Environment(tools=[], ENV={})
    if options.cache:
        from npuseal.scons.cache import CheckedCache

        environment.CacheDir(str(options.cache), CheckedCache)
        unfinished.touch()  # the cache replaces files without running a stage
    run = _runner(Script.GetOption("num_jobs"))
    builds = [Build(project, options, target, name) for target in options.targets for name in options.names]
    for build in builds:
        for stage in stages_of(build):
            reads = [environment.File(str(build.path(name))) for name in written(build, stage.reads)]
            writes = [environment.File(str(build.path(name))) for name in stage.writes]
            signature = environment.Value(repr((own_code(), [each(build) for each in stage.depends])))
            work = _Work(partial(run, partial(_run_stage, stage.work, build)), unfinished, build.bundle)
            environment.Command(writes, [*reads, signature], Script.Action(work, f"{stage.label:8}$TARGET"))
            if options.verbosity > 1 and stage.label in {"graph", "plan"}:  # they print only when they run
                environment.AlwaysBuild(writes)
            if not stage.is_shared(build):
                environment.NoCache(writes)
        bundle = environment.File(str(build.bundle))
        environment.Precious(bundle)  # a failed build leaves the last good bundle as it was
        environment.Clean(bundle, environment.Dir(str(build.folder)))
        environment.Default(bundle)
    if options.image:
        bundles = [build.bundle for build in builds]
        action = Script.Action(_Work(partial(_publish, project, options, bundles, options.image), unfinished), None)
        environment.AlwaysBuild(environment.Alias("publish", [environment.File(str(each)) for each in bundles], action))


def _runner(jobs: int) -> Callable[[Callable[[], str | None]], str | None]:
    if jobs == 1:
        return lambda work: work()
    from npuseal.scons.workers import start_workers

    return start_workers(jobs)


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


def _run_stage(work: Work, build: Build) -> str | None:
    logger.info("%s for %s: %s", build.graph_name, build.target_name, work.__name__.replace("_", " "))
    return work(dataclasses.replace(build))  # a copy, so that no stage keeps what it has read


def _publish(project: Project, options: Options, bundles: list[Path], image: Path) -> str:
    from npuseal.publish import DEFAULT_PREFIX
    from npuseal.publish.commands import publish
    from npuseal.publish.place import Place

    return publish(
        project, bundles, Place(image, options.prefix or DEFAULT_PREFIX), trust_file=options.trust
    ).describe()


class _Work:
    """The body of an SCons action."""

    def __init__(self, function: Callable[[], str | None], unfinished: Path, bundle: Path | None = None) -> None:
        self._function, self._unfinished, self._bundle = function, unfinished, bundle

    def __call__(self, target: object, source: object, env: object) -> None:  # noqa: ARG002
        self._unfinished.touch()
        try:
            summary = self._function()
        except (NpusealError, OSError) as failure:
            error = to_npuseal_error(failure)
            text = f"{error.verdict}: {error}"
            if self._bundle and self._bundle.exists():
                text += f"\ndist/{self._bundle.name} is from an earlier build."
            raise StageError(errstr=printable(text), status=error.exit_status) from None
        sys.stdout.write(f"{summary}\n" if summary else "")

    def get_contents(self, *_: object) -> bytes:
        """The action's signature. The stage's settings say all that matters, and no path of this checkout."""
        return b"npuseal"
