"""Check this machine, naming each cause and its fix."""

import os
import platform
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import click

from npuseal.cli import json_option, print_json
from npuseal.cli.sandbox import sandbox_option
from npuseal.devices.virtual import QEMU
from npuseal.errors import BlockedError, NpusealError, RefusedError
from npuseal.execution.context import ExecutionContext
from npuseal.execution.settings import Settings
from npuseal.project import Project, home
from npuseal.sandbox import Bubblewrap, Job, Limits
from npuseal.tools import BUILD_TOOLS, Tool, conan, require

NEEDED_GIB = 3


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


def check_project() -> str:
    project = Project.here()
    counts = len([project.target(name) for name in project.targets()]), len([*map(project.policy, project.policies())])
    return f"{project.root}: {counts[0]} targets and {counts[1]} policies are valid"


def _fetched() -> bool:
    return all(tool.receipt.exists() for tool in BUILD_TOOLS)


@click.command()
@sandbox_option
@json_option
def doctor(sandbox: str, as_json: bool) -> None:
    """Check this machine and project; name each cause and its fix."""
    checks: dict[str, Callable[[], str]] = {
        "machine": check_machine,
        "home": check_home,
        "tools": check_tools,
        "sandbox": lambda: check_sandbox(sandbox),
        "project": check_project,
    }
    results = []
    for name, check in checks.items():
        try:
            results.append({"check": name, "ok": True, "found": check(), "fix": ""})
        except NpusealError as error:
            results.append({"check": name, "ok": False, "found": error.message, "fix": error.hint})
    healthy = all(result["ok"] for result in results)
    if as_json:
        print_json({"verdict": "pass" if healthy else "fail", "checks": results})
    for result in [] if as_json else results:
        click.echo(f"{'ok' if result['ok'] else 'FAIL':6}{result['check']:9}{result['found']}")
        click.echo(f"{'':15}{result['fix']}\n" if result["fix"] else "", nl=False)
    sys.exit(0 if healthy else 1)
