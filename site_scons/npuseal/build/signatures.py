"""All that a stage depends on besides the files of earlier stages. When one of these changes, it runs again."""

import functools
import hashlib
import os
import re
from pathlib import Path

from npuseal import files
from npuseal.build.build import Build
from npuseal.bundle.members import Runtime, binaries_of, policy_of
from npuseal.project import PACKAGE, Project, files_under, fingerprint
from npuseal.tools import BUILD_TOOLS, Tool

# How protobuf writes an ONNX tensor's `location`: finding it so saves importing ONNX when there is nothing to do.
EXTERNAL_DATA = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


def source(build: Build) -> object:
    options = build.options
    if build.model:
        settings = options.method, options.shapes, options.state, options.tolerance, options.per_channel
        return _model(build.model), _content(options.calibrate), settings
    folder = build.project.graph_folder(build.graph_name)
    contents = [(str(path.relative_to(folder)), fingerprint([path])) for path in files_under(folder)]
    return contents, options.parameters, options.tolerance, options.per_channel


def target(build: Build) -> object:
    return _target(build.project, build.target_name)


def policies(build: Build) -> object:
    return _policies(build.project, build.options.runtime)


def runtime(build: Build) -> object:
    return build.options.runtime


def sdk(build: Build) -> object:
    return build.options.sdk and _sdk(build.options.sdk)


def tools(_: Build) -> object:
    return [tool.pin for tool in BUILD_TOOLS]


def cross_compiler(build: Build) -> object:
    return build.options.sandbox, Tool.GCC_AARCH64.pin, Tool.TIM_VX_SDK.pin, _own_files("backend/native")


def device(build: Build) -> object:
    options = build.options
    return options.device, options.sandbox, options.limits, _own_files("backend/native/bridge", "devices", "sandbox")


def host_compiler(build: Build) -> object:
    return _content(build.options.compiler)


def imported_nbg(build: Build) -> object:
    return _content(build.options.nbg)


@functools.cache
def _model(path: Path) -> list[str]:
    data = files.read(path)
    digests = [hashlib.sha256(data).hexdigest()]
    names = set()
    for found in EXTERNAL_DATA.finditer(data):
        length = sum((octet & 0x7F) << 7 * place for place, octet in enumerate(found[1]))
        names.add(os.fsdecode(data[found.end() : found.end() + length]))
    return digests + [_digest(path.parent / name) for name in sorted(names) if (path.parent / name).is_file()]


@functools.cache
def own_code() -> str:
    """An input of every stage, since SCons does not notice a change in a function that an action calls."""
    return fingerprint(path for path in _package_files() if path.suffix == ".py" and path.parent.name != "cli")


@functools.cache
def _package_files() -> list[Path]:
    return [path for path in files_under(PACKAGE) if not path.is_relative_to(PACKAGE / "defaults")]


@functools.cache
def _own_files(*folders: str) -> str:
    return fingerprint(
        path for path in _package_files() if any(path.is_relative_to(PACKAGE / each) for each in folders)
    )


@functools.cache
def _digest(path: Path) -> str:
    return fingerprint([path])


def _content(path: Path | None) -> str | None:
    return hashlib.sha256(files.read(path)).hexdigest() if path else None


@functools.cache
def _sdk(folder: Path) -> str:
    return fingerprint(path for name in ("include", "lib", "lib64") for path in files_under(folder / name))


@functools.cache
def _target(project: Project, name: str) -> str:
    return fingerprint(project.target_files(name))


@functools.cache
def _policies(project: Project, runtime: Runtime) -> str:
    return fingerprint(path for kind in binaries_of("") for path in project.policy_files(policy_of(kind, runtime)))
