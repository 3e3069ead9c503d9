"""Check this machine, naming each cause and its fix."""

import logging
import os
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from npuseal.devices.virtual import QEMU
from npuseal.errors import BlockedError, NpusealError, RefusedError
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import Settings
from npuseal.project import Project, home
from npuseal.sandbox import Bubblewrap, Job, Limits
from npuseal.tools import BUILD_TOOLS, Tool, conan, require

logger = logging.getLogger(__name__)

NEEDED_GIB = 3


@dataclass(frozen=True)
class Diagnosis:
    check: str
    ok: bool
    found: str
    fix: str = ""


def diagnose(project: Project, sandbox: str) -> list[Diagnosis]:
    """Every check is made, whatever the others found."""
    checks: dict[str, Callable[[], str]] = {
        "machine": check_machine,
        "home": check_home,
        "tools": check_tools,
        "sandbox": lambda: check_sandbox(sandbox),
        "project": lambda: check_project(project),
    }
    results = []
    for name, check in checks.items():
        logger.info("checking: %s", name)
        try:
            results.append(Diagnosis(name, ok=True, found=check()))
        except NpusealError as error:
            results.append(Diagnosis(name, ok=False, found=error.message, fix=error.hint))
    return results


def check_machine() -> str:
    found = f"{platform.machine()} {platform.system()} {platform.release()}, {' '.join(platform.libc_ver())}"
    if (platform.machine(), platform.system(), platform.libc_ver()[0]) != ("x86_64", "Linux", "glibc"):
        raise BlockedError(f"this is {found}", "The vendor's simulator needs x86-64 Linux with glibc.")
    return f"{found}, Python {platform.python_version()}"


def check_home() -> str:
    existing = next(folder for folder in (home(), *home().parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise BlockedError(f"{home()} cannot be written", "Set NPUSEAL_HOME to a folder of your own.")
    free = shutil.disk_usage(existing).free >> 30
    if free < NEEDED_GIB and not _fetched():
        raise BlockedError(f"{home()} has {free} GiB free", f"The tools need {NEEDED_GIB}; NPUSEAL_HOME moves them.")
    return f"{home()}, {free} GiB free"


def check_tools() -> str:
    if not (present := [tool for tool in Tool if tool.receipt.exists()]):
        return "not fetched yet; the first build does that"
    for tool in present:
        require(tool)
    if conan("cache", "check-integrity", "*", "-verror").returncode:
        raise RefusedError("a fetched file has changed", f"Delete {home() / 'conan'}; the next build fetches it again.")
    return f"{', '.join(present)}: every file is as it was fetched"


def check_sandbox(name: str) -> str:
    if not _fetched():
        setting = Path("/proc/sys/user/max_user_namespaces")
        if name == Bubblewrap.name and (not setting.exists() or setting.read_text().strip() == "0"):
            raise BlockedError("user namespaces are switched off", Bubblewrap.advice)
        return "not tried, as the tools are not fetched yet"
    context = ExecutionContext(Settings(sandbox=name))
    job = Job([*QEMU, "--version"], {"/simulator": context.simulator_files.simulator}, Limits(wall_seconds=30))
    if (outcome := context.sandbox.run(job)).status != 0:
        raise BlockedError(
            f"QEMU did not start in the sandbox: {outcome.ending}", outcome.stderr.decode(errors="replace")
        )
    other = "" if context.engine else "; `--sandbox docker` tries Docker"
    return f"QEMU starts under {outcome.record['sandbox']}, with the limits and the seccomp filter{other}"


def check_project(project: Project) -> str:
    targets = [project.target(name) for name in project.targets()]
    policies = [project.policy(name) for name in project.policies()]
    return f"{project.root}: {len(targets)} targets and {len(policies)} policies are valid"


def _fetched() -> bool:
    return all(tool.receipt.exists() for tool in BUILD_TOOLS)
