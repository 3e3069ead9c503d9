"""The SCons adapter: `generate` is a tool for any SConstruct, and `configure` is a whole SConstruct in one call."""

from collections.abc import Collection, Iterable
from pathlib import Path

from SCons import Script
from SCons.Node import FS

from npuseal.build.build import Build
from npuseal.build.options import Options, describe_options, parse_options
from npuseal.errors import InputError
from npuseal.project import Project
from npuseal.scons.builders import exists, generate
from npuseal.scons.declare import exiting, session
from npuseal.scons.records import keep_records_in
from npuseal.startup import configure_logging

__all__ = ["configure", "exists", "generate"]


def configure(arguments: Iterable[tuple[str, str]], own: Collection[str] = ()) -> list[object]:
    """Build what the command line asks for, and return the bundles' nodes.

    `own` names the SConstruct's own variables, which are then not taken for mistakes.
    """
    project = session().project
    if Script.GetOption("help"):
        Script.Help(describe_options(project), append=True)
        return []
    with exiting():
        given = [(key, value) for key, value in arguments if key not in own]
        options = _options(project, given)
        if options.names:
            keep_records_in(session().take_build_folder())
        builds = [Build(project, options, target, name) for target in options.targets for name in options.names]
        bundles = [session().bundle(build) for build in builds]
        for bundle in bundles:
            session().environment.Default(bundle)
        if options.image:
            session().publish("publish", bundles, options)
        if bundles and Script.GetOption("clean") and {"graph", "model"}.isdisjoint(dict(given)):
            session().environment.Clean(bundles[0], _all_built(project, options))
    return bundles


def _all_built(project: Project, options: Options) -> list[object]:
    """Also what no graph's folder accounts for, such as a model's bundle."""
    stamps = (each for target in options.targets for each in (project.root / "build" / target).glob("*/stamps"))
    builds = [Build(project, options, each.parent.parent.name, each.parent.name) for each in stamps]
    return [FS.get_default_fs().Entry(str(path)) for build in builds for path in (build.folder, build.bundle)]


def _options(project: Project, arguments: list[tuple[str, str]]) -> Options:
    options, asked = parse_options(arguments, project, Path(Script.GetLaunchDir())), Script.COMMAND_LINE_TARGETS
    if (options.image is not None and "publish" not in asked) or (
        options.names and "publish" in asked and not options.image
    ):
        raise InputError("`publish` and image= go together", "Such as: scons publish graph=erf_mask image=rootfs")
    configure_logging(options.verbosity)
    if options.names or (not options.image and (Script.DEFAULT_TARGETS or set(asked) - {"publish"})):
        return options
    if Script.GetOption("clean"):
        return parse_options({"target": "all", **dict(arguments), "graph": "all"}.items(), project, project.root)
    raise InputError("say what to build, with graph=NAME or model=FILE", describe_options(project))
