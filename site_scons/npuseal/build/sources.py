"""All that a stage depends on besides the files of earlier stages. When one of these changes, it runs again."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from npuseal import files
from npuseal.build.build import Build
from npuseal.bundle.members import binaries_of
from npuseal.errors import InputError
from npuseal.project import PACKAGE, fingerprint, package_files
from npuseal.targets.runtimes import RUNTIMES
from npuseal.tools import BUILD_TOOLS, Tool

# How protobuf writes an ONNX tensor's `location`: finding it so saves importing ONNX when there is nothing to do.
EXTERNAL_DATA = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")

Lister = Callable[[Path], Iterable[Path]]  # the files under a folder, with those that a rule has yet to make


@dataclass(frozen=True)
class Sources:
    """Files go by names that are the same in every checkout, as those are hashed with them."""

    settings: object = None
    files: dict[str, Path] = field(default_factory=dict)


Depends = Callable[[Build, Lister], Sources]


def source(build: Build, under: Lister) -> Sources:
    options = build.options
    overrides = build.graph_name, options.tolerance, options.per_channel, options.accept
    if model := build.model:
        named = {f"data/{name}": model.parent / name for name in _external_data(model)}
        data, how = options.calibrate, options.preprocess
        named |= _folder("samples", data, under) if data and data.is_dir() else _given(samples=data)
        named |= _given(model=model, preprocess=how if isinstance(how, Path) else None)
        settings: list[object] = [overrides, options.method, options.shapes, options.state, options.seals_samples]
        settings += [options.stream, options.takes_pixels, how if isinstance(how, str) else None]
        if data and options.method == "search":  # it asks the vendor's compiler about the chip
            settings += [options.budget, build.target_name, tools(build, under).settings]
            named |= target(build, under).files
        return Sources(settings, named)
    folder = build.graph_folder
    generated = {f"graph/{path.relative_to(folder)}": made for path, made in build.generated}
    return Sources((overrides, options.parameters), _folder("graph", folder, under) | generated)


def target(build: Build, _: Lister) -> Sources:
    return Sources(build.target_name, _chain("target", build.project.target_files(build.target_name)))


def policies(build: Build, _: Lister) -> Sources:
    names = dict.fromkeys(runtime.policy(kind) for kind in binaries_of("") for runtime in RUNTIMES.values())
    return Sources(None, _chain("policy", (path for name in names for path in build.project.policy_files(name))))


def runtime(build: Build, _: Lister) -> Sources:
    return Sources(build.options.runtime)


def accepted(build: Build, _: Lister) -> Sources:
    return Sources(build.options.accept)


def container(build: Build, _: Lister) -> Sources:
    return Sources(build.options.nbg_version)


def sdk(build: Build, under: Lister) -> Sources:
    folders = ("include/tim", "lib", "lib64") if (root := build.options.sdk) else ()
    return Sources(
        None, {n: p for each in folders if root for n, p in _folder(f"sdk/{each}", root / each, under).items()}
    )


def tools(_build: Build, _: Lister) -> Sources:
    return Sources([tool.pin for tool in BUILD_TOOLS])


def cross_compiler(build: Build, _: Lister) -> Sources:
    return Sources((build.options.sandbox, Tool.GCC_AARCH64.pin, Tool.TIM_VX_SDK.pin, _own_files("backend/native")))


def device(build: Build, _: Lister) -> Sources:
    options, own = build.options, _own_files("backend/native/bridge", "devices", "sandbox")
    return Sources((options.device, options.sandbox, options.limits, own))


def host_compiler(build: Build, _: Lister) -> Sources:
    return Sources(None, _given(compiler=build.options.compiler))


def imported_nbg(build: Build, _: Lister) -> Sources:
    return Sources(None, _given(nbg=build.options.nbg))


@functools.cache
def own_code() -> str:
    """An input of every stage, since SCons does not notice a change in a function that an action calls."""
    return fingerprint(path for path in package_files() if path.suffix == ".py" and path.parent.name != "cli")


@functools.cache
def _own_files(*folders: str) -> str:
    starts = tuple(f"{PACKAGE / each}/" for each in folders)
    return fingerprint(path for path in package_files() if str(path).startswith(starts))


def _given(**paths: Path | None) -> dict[str, Path]:
    return {name: path for name, path in paths.items() if path}


def _chain(kind: str, paths: Iterable[Path]) -> dict[str, Path]:
    return {f"{kind}/{number}/{path.name}": path for number, path in enumerate(paths)}


def _folder(name: str, folder: Path, under: Lister) -> dict[str, Path]:
    return {f"{name}/{path.relative_to(folder)}": path for path in under(folder)}


def _external_data(model: Path) -> list[str]:
    try:
        data, names = files.read(model), set()
    except InputError:  # a rule has yet to make it, or the stage will say what is wrong
        return []
    for found in EXTERNAL_DATA.finditer(data):
        length = sum((octet & 0x7F) << 7 * place for place, octet in enumerate(found[1]))
        names.add(os.fsdecode(data[found.end() : found.end() + length]))
    return sorted(name for name in names if "\0" not in name)
