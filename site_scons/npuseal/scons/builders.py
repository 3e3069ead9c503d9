"""The methods that the tool adds to an environment. Their keywords are the command line's arguments."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from SCons.Node import FS
from SCons.Util import flatten

from npuseal.build.build import Build
from npuseal.build.options import ARGUMENTS, Options, parse_options
from npuseal.errors import InputError, unknown
from npuseal.project import Project
from npuseal.scons.declare import Node, action_of, exiting, node_of, session
from npuseal.text import require_name

# A mapping stands for several arguments: params={"bins": 257} is param.bins=257.
MAPPINGS = {"params": "param", "shapes": "shape", "state": "state", "limits": "limit", "mounts": "mount"}
KEYWORDS = {"name", *MAPPINGS, *(key for key in ARGUMENTS if "." not in key)}
SOURCES = {"model", "calibrate", "nbg"}  # a rule may make these, in a variant folder too


def generate(env: Node) -> None:
    """Add NpuBundle, NpuReport and NpuPublish to an SCons environment."""
    env.AddMethod(_bundle, "NpuBundle")
    env.AddMethod(_report, "NpuReport")
    env.AddMethod(_publish, "NpuPublish")


def exists(_env: Node) -> bool:
    """SCons asks every tool this."""
    return True


def _bundle(_env: Node, *, graph: object = None, name: str | None = None, **settings: object) -> Node:
    """`graph` is a graph's name or its folder. `name` renames it, and else `params` go into the bundle's file name."""
    project = session().project
    with exiting():
        if (graph is None) == (settings.get("model") is None):
            raise InputError("NpuBundle: expected either graph= or model=")
        is_named = isinstance(graph, str) and "/" not in graph
        folder = None if graph is None else _graph_folder(project, str(graph)) if is_named else _path(graph)
        options = _options(project, settings, graphs=(folder.name,) if folder else ())
        if len(options.targets) != 1:
            raise InputError("NpuBundle: expected one target", "Call it once for each.")
        require_name(own := name or options.names[0], "NpuBundle: a graph's name")
        options = replace(options, renamed=own) if options.model else options
        variant = "" if name else _variant(options)
        twin = folder and (_in_variant_folder(folder) if is_named else Path(_node(graph).abspath))
        build = Build(project, options, options.targets[0], own, variant, folder)
        return session().bundle(build, None if twin == folder else twin)


def _report(_env: Node, page: object, bundle: object) -> Node:
    """It is written whenever it is asked for, as it also shows the evidence of later runs."""
    with exiting():
        source, target, environment = _path(bundle), node_of(Path(_node(page).abspath)), session().environment
    work = partial(_write_report, session().project, source, Path(target.abspath))
    environment.Command(target, node_of(source), action_of(work, f"report  {target}"))
    return environment.AlwaysBuild(target)[0]


def _publish(_env: Node, alias: str, bundles: object, *, image: object, **settings: object) -> Node:
    """The image may be the target of another rule."""
    with exiting():
        options = _options(session().project, {"image": image, **settings})
        node = session().publish(alias, [node_of(_path(each)) for each in flatten(bundles)], options)
    session().environment.Requires(node, [each for each in flatten(image) if isinstance(each, FS.Base)])
    return node


def _write_report(project: Project, bundle: Path, page: Path) -> str:
    from npuseal.report.page import write_report

    return f"{project.show(page)}: {write_report(project, bundle, page).headline}"


def _options(project: Project, settings: Mapping[str, object], graphs: tuple[str, ...] = ()) -> Options:
    return parse_options(_arguments(settings), project, Path(FS.get_default_fs().getcwd().srcnode().abspath), graphs)


def _arguments(settings: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if key not in KEYWORDS and "." not in key:
            raise unknown("argument", key, KEYWORDS)
        if value is None or value == "":
            continue
        if key not in MAPPINGS:
            yield key, str(_path(value)) if key in SOURCES else _text(value)
        elif isinstance(value, Mapping):
            yield from ((f"{MAPPINGS[key]}.{inner}", _text(each)) for inner, each in value.items())
        else:
            raise InputError(f"{key}=: expected a dictionary, found {value!r}")


def _text(value: object) -> str:
    """Of a value, a shape or a node."""
    parts = flatten(value)
    return ",".join(str(_path(each) if isinstance(each, FS.Base) or str(each)[:1] == "#" else each) for each in parts)


def _node(value: object) -> Node:
    if len(nodes := flatten(value)) != 1:
        raise InputError(f"expected one file, found {[str(each) for each in nodes]}", "Make one call for each.")
    return nodes[0] if isinstance(nodes[0], FS.Base) else FS.get_default_fs().Entry(str(Path(nodes[0]).expanduser()))


def _in_variant_folder(path: Path) -> Path:
    """Where a rule of the SConscript that is being read would make it."""
    here = FS.get_default_fs().getcwd()
    source = here.srcnode().abspath
    return Path(here.abspath, path.relative_to(source)) if path.is_relative_to(source) else path


def _path(value: object) -> Path:
    """A source is read where it is, and never from a copy in a variant folder."""
    node = _node(value)
    is_made = node.has_explicit_builder() or not node.srcnode().exists()
    return Path(node.abspath if is_made else node.srcnode().abspath)


def _graph_folder(project: Project, name: str) -> Path:
    """A rule may have yet to make it."""
    return project.graphs().get(name, project.root / "graphs" / name)


def _variant(options: Options) -> str:
    text = "".join(f"-{key}_{value}" for key, value in options.parameters)
    return (
        text if re.fullmatch(r"[\w.-]{0,64}", text, re.ASCII) else f"-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    )
