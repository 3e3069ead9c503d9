"""The KEY=VALUE arguments of a build. This module is light, as even a build with nothing to do reads it."""

import contextlib
import hashlib
import os
import re
import shutil
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar, cast, get_args

from npuseal.errors import InputError, unknown
from npuseal.execution.settings import SANDBOXES, VIRTUAL, Settings
from npuseal.findings import parse_findings
from npuseal.project import Project
from npuseal.quantise import DEFAULT_BUDGET, DEFAULT_METHOD, Method
from npuseal.targets.runtimes import RuntimeName
from npuseal.text import require_name

ARGUMENTS = {
    "graph": ("NAME[,NAME...]|all", "what to build"),
    "model": ("FILE", "a TFLite or ONNX model to build, under its file's name"),
    "calibrate": (
        "FOLDER|DATA.npz",
        "samples of the model's inputs to quantise it with: pictures, WAV files or arrays",
    ),
    "preprocess": ("NAME|FILE.toml", "how a picture becomes the input: imagenet, letterbox, unit, signed, or your own"),
    "input": ("model|pixels", "pixels: the graph takes RGB bytes, and normalises them itself (default: model)"),
    "method": ("NAME", "how calibrate= quantises: search (default), minmax, percentile or float16"),
    "budget": ("1.5", "the most cycles that the search may spend, as a multiple of those in 8 bits"),
    "vectors": ("made-up|samples", "whether a few of those samples are sealed, and so ship (default: made-up)"),
    "shape.KEY": ("1,3,48,192", "the sizes of the model's input KEY, where it leaves them open"),
    "state.KEY": ("OUTPUT", "the model's output that feeds its input KEY in the next frame"),
    "stream": ("AXIS", "the time axis of a model that is to take a frame at a time: its name, or its index"),
    "tolerance": ("CODES", "the largest error allowed, in place of the graph's own"),
    "per_channel": ("shader|nn", "where per-channel convolutions run, in place of the graph's own choice"),
    "target": ("NAME[,NAME...]|all", "which chips to build for (default: sim)"),
    "sdk": ("DIR|conan:REFERENCE", "the device's TIM-VX: include/ and lib/, which is sealed too"),
    "runtime": ("timvx|openvx|viplite", "what the runner and the library call (default: the target's)"),
    "nbg_version": ("0x10020", "the NBG's container (default: one that the board's stock firmware loads)"),
    "accept": ("ID[,ID...]", "findings that are to refuse nothing"),
    "device": ("URL", "where to compile and qualify: virtual (default), adb://SERIAL or ssh://HOST"),
    "compiler": ("FILE", "the evidence of a host SDK that passed `npuseal sdk compile`"),
    "nbg": ("FILE", "an NBG made elsewhere, to seal in place of compiling one"),
    "param.KEY": ("VALUE", "a value for the graph's param(KEY, default)"),
    "limit.KEY": ("NUMBER", "a sandbox limit"),
    "sandbox": ("bwrap|docker", "what isolates vendor code (default: bwrap)"),
    "cluster": ("ADDRESS", "a Dask scheduler, whose workers run the sandboxed jobs"),
    "cache": ("DIR", "a cache of built files, which several machines may share"),
    "launcher": ("PROGRAM", "what starts the C++ compiler, such as ccache"),
    "verbose": ("1|2", "1 logs each step; 2 also prints the graph after each pass, and the plan"),
    "image": ("PATH", "for `scons publish`: the folder or image to publish into"),
    "trust": ("FILE", "for `scons publish`: the trust file (default: policy/trust.json)"),
    "prefix": ("FOLDER", "for `scons publish`: the folder in the image (default: /opt/npuseal)"),
    "partition": ("N", "for `scons publish`: the partition of a disk"),
    "mount.KEY": ("FILE", "for `scons publish`: the image that the device mounts on the folder KEY"),
}
LIMITS = ("cpu_seconds", "memory_mib", "processes", "file_mib", "files", "descriptors", "wall_seconds")
MAX_BUDGET = 100
METHODS: tuple[Method, ...] = get_args(Method)

Choice = TypeVar("Choice", bound=str)
Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    graphs: tuple[str, ...] = ()
    model: Path | None = None
    calibrate: Path | None = None
    preprocess: str | Path | None = None  # a preset's name, or a file
    takes_pixels: bool = False
    method: Method = DEFAULT_METHOD
    budget: float = DEFAULT_BUDGET
    seals_samples: bool = False
    shapes: Pairs = ()
    state: Pairs = ()
    stream: str = ""
    tolerance: int | None = None
    per_channel: Literal["shader", "nn"] | None = None
    targets: tuple[str, ...] = ("sim",)
    parameters: Pairs = ()
    image: Path | None = None
    trust: Path | None = None
    prefix: str | None = None
    partition: int | None = None
    mounts: tuple[tuple[str, Path], ...] = ()
    renamed: str | None = None  # the model's graph
    nbg: Path | None = None
    nbg_version: int | None = None
    accept: tuple[str, ...] = ()
    compiler: Path | None = None
    cache: Path | None = None
    verbosity: int = 0

    @property
    def model_name(self) -> str | None:
        """The model's file name without its suffix, with `_` for whatever a graph's name cannot have."""
        if self.model is None:
            return None
        if self.renamed:
            return self.renamed
        stem = unicodedata.normalize("NFC", self.model.stem)
        name = re.sub(r"[^A-Za-z0-9_-]+", "_", stem).lstrip("_-")
        if stem.isascii() and 0 < len(name) <= 64:
            return name
        # What was lost may be all that tells two models apart.
        return f"{name[:55].rstrip('_') or 'model'}_{hashlib.sha256(os.fsencode(stem)).hexdigest()[:8]}"

    @property
    def names(self) -> tuple[str, ...]:
        """Of all that is to be built."""
        return (*self.graphs, self.model_name) if self.model_name else self.graphs


def parse_options(
    arguments: Iterable[tuple[str, str]], project: Project, folder: Path, graphs: tuple[str, ...] = ()
) -> Options:
    """Paths are relative to `folder`. `graphs` need not exist yet."""
    given: dict[str, str] = {}
    for key, value in arguments:
        prefix, dot, _ = key.partition(".")
        if (f"{prefix}.KEY" if dot else key) not in ARGUMENTS:
            raise unknown("argument", key, ARGUMENTS)
        if given.setdefault(key, value) != value:
            raise InputError(f"{key}= is given twice, as {given[key]!r} and {value!r}", "Separate names with commas.")

    def path(key: str) -> Path | None:
        return folder / Path(given[key]).expanduser() if given.get(key) else None

    options = Options(
        graphs=graphs or _names("graph", given.get("graph", ""), project.graphs()),
        model=path("model"),
        calibrate=path("calibrate"),
        preprocess=path("preprocess") if Path(given.get("preprocess", "")).suffix else given.get("preprocess"),
        takes_pixels=_choice(given, "input", ("model", "pixels")) == "pixels",
        method=_choice(given, "method", METHODS) or DEFAULT_METHOD,
        budget=parse_budget(given["budget"]) if given.get("budget") else DEFAULT_BUDGET,
        seals_samples=_choice(given, "vectors", ("made-up", "samples")) == "samples",
        shapes=_prefixed(given, "shape."),
        state=_prefixed(given, "state."),
        stream=given.get("stream", ""),
        tolerance=_number(given, "tolerance", 0xFFFF),
        per_channel=_choice(given, "per_channel", ("shader", "nn")),
        verbosity=_number(given, "verbose", 2) or 0,
        targets=_names("target", given.get("target", ""), project.targets()) or ("sim",),
        parameters=_prefixed(given, "param."),
        limits=_limits(given),
        image=path("image"),
        trust=path("trust"),
        prefix=given.get("prefix"),
        partition=_number(given, "partition", 999),
        mounts=tuple((point, folder / Path(file).expanduser()) for point, file in _prefixed(given, "mount.")),
        nbg=path("nbg"),
        nbg_version=_version(given["nbg_version"]) if given.get("nbg_version") else None,
        accept=parse_findings([given.get("accept", "")]),
        sdk=_from_conan(given["sdk"]) if given.get("sdk", "").startswith("conan:") else path("sdk"),
        cluster=given.get("cluster") or None,
        runtime=cast("RuntimeName | None", given.get("runtime")),  # Settings checks it
        device=given.get("device", VIRTUAL),
        compiler=path("compiler"),
        sandbox=given.get("sandbox", SANDBOXES[0]),
        cache=path("cache"),
        launcher=_program(given["launcher"], folder) if given.get("launcher") else None,
    )
    _check_model(options)
    _check_together(options)
    if "nbg" in given:
        _check_import(options, project)
    return options


def describe_options(project: Project) -> str:
    lines = [f"  {f'{key}={value}':34}{meaning}" for key, (value, meaning) in ARGUMENTS.items()]
    lists = {"Graphs": project.graphs(), "Targets": project.targets(), "Limits": LIMITS}
    lines += ["", *(f"{title}: {', '.join(names)}" for title, names in lists.items())]
    return "\n".join(
        ["Usage: scons [publish] graph=NAME|model=FILE [KEY=VALUE...] [-j JOBS] [-c to clean]", "", *lines, ""]
    )


def _check_model(options: Options) -> None:
    if (options.method != DEFAULT_METHOD or options.seals_samples) and not options.calibrate:
        raise InputError(f"{'vectors' if options.seals_samples else 'method'}= goes with calibrate=")
    if options.budget != DEFAULT_BUDGET and not (options.calibrate and options.method == "search"):
        raise InputError("budget= goes with calibrate= and its search")
    for key, value in {
        "preprocess": options.preprocess,
        "input": options.takes_pixels,
        "stream": options.stream,
    }.items():
        if value and not options.model:
            raise InputError(f"{key}= goes with model=")
    if (options.shapes or options.state) and not options.model:
        raise InputError(f"{'shape' if options.shapes else 'state'}.KEY= goes with model=")
    if options.calibrate and not options.model:
        raise InputError("calibrate= goes with model=", "A graph's folder holds a graph that is already quantised.")
    if options.parameters and options.model and not options.graphs:
        raise InputError("param.KEY= goes with graph=", "A model has no parameters.")
    if options.model_name in options.graphs:
        raise InputError(f"model= and graph= would both be sealed as {options.model_name}", "Build one at a time.")


def _check_together(options: Options) -> None:
    if options.launcher and options.sandbox == "docker":
        raise InputError("launcher= names a program of this machine, which no container has", "Keep one of them.")
    if options.cluster and (options.device != VIRTUAL or options.compiler):
        raise InputError("cluster= runs the simulator, so it goes with neither device= nor compiler=")
    if options.nbg and options.compiler:
        raise InputError("nbg= and compiler= each give the NBG", "Keep one of them.")
    if options.nbg_version and (options.nbg or options.compiler or options.device != VIRTUAL):
        raise InputError("nbg_version= goes with none of nbg=, compiler= and device=", "Their NBGs are never repacked.")
    if options.cache and options.cache.is_file():
        raise InputError(f"cache=: expected a folder, found a file at {options.cache}")
    if options.sdk and not options.sdk.is_dir():
        raise InputError(f"sdk=: expected a folder, found none at {options.sdk}")


def parse_budget(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1 <= float(text) <= MAX_BUDGET:
            return float(text)
    raise InputError(f"budget: expected a number from 1 to {MAX_BUDGET}, such as {DEFAULT_BUDGET}, found {text!r}")


def parse_shapes(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """From `INPUT=1,3,48,192`. An input's name may hold any character."""
    shapes = {}
    for text in texts:
        if not (found := re.fullmatch(r"(?s)(.+)=\s*\[?([1-9]\d{0,8}(?:[, x]+[1-9]\d{0,8})*)]?", text)):
            raise InputError(f"expected a shape such as INPUT=1,3,48,192, found {text!r}")
        shapes[found[1]] = tuple(map(int, re.findall("[0-9]+", found[2])))
    return shapes


def _choice(given: dict[str, str], key: str, choices: tuple[Choice, ...]) -> Choice | None:
    if not given.get(key):
        return None
    for choice in choices:
        if choice == given[key].lower():
            return choice
    raise InputError(f"{key}=: expected {' or '.join(choices)}, found {given[key]!r}")


def _number(given: dict[str, str], key: str, most: int) -> int | None:
    if (text := given.get(key)) is None:
        return None
    if not (re.fullmatch("[0-9]{1,9}", text) and int(text) <= most):
        raise InputError(f"{key}=: expected a whole number from 0 to {most}, found {text!r}")
    return int(text)


def _version(text: str) -> int:
    """An SConstruct's 0x10020 arrives in decimal."""
    try:
        return int(text, 0)
    except ValueError:
        raise InputError(f"nbg_version=: expected a version such as 0x10020, found {text!r}") from None


def _from_conan(argument: str) -> Path:
    from npuseal.tools.board_packages import package_folder

    return package_folder(argument.removeprefix("conan:"))


def _program(name: str, folder: Path) -> str:
    if found := shutil.which(folder / Path(name).expanduser() if "/" in name else name):
        return str(Path(found).absolute())
    raise InputError(f"launcher=: expected a program, found no {name!r}", "Install it, or give its path.")


def _limits(given: dict[str, str]) -> Pairs:
    limits = _prefixed(given, "limit.")
    for key, value in limits:
        if key not in LIMITS:
            raise unknown("limit", key, LIMITS)
        if not (value.isascii() and value.isdigit() and 0 < int(value[:12]) < 1 << 31):
            raise InputError(f"limit.{key}: expected a positive whole number, found {value!r}")
    return limits


def _check_import(options: Options, project: Project) -> None:
    if options.nbg is None:
        raise InputError("nbg=: expected a file, found nothing", "Leave it out to compile the graph.")
    if len(options.names) != 1 or len(options.targets) != 1:
        found = f"found {len(options.names)} and {len(options.targets)}"
        raise InputError(f"nbg=: expected one graph and one target, {found}", "An NBG is one graph for one chip.")
    folder = project.root / "build" / options.targets[0] / options.names[0]
    if options.nbg.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"nbg=: {options.nbg} is in the folder that this build writes", "Copy it elsewhere first.")


def _prefixed(given: dict[str, str], prefix: str) -> Pairs:
    return tuple(sorted((key.removeprefix(prefix), value) for key, value in given.items() if key.startswith(prefix)))


def _names(kind: str, text: str, known: Iterable[str]) -> tuple[str, ...]:
    names = tuple(known if text == "all" else dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
    for name in names:
        if name not in known:
            raise unknown(kind, name, known)
        require_name(name, f"a {kind}'s name", f"Rename it: a {kind} gives its name to files and to C functions.")
    return names
