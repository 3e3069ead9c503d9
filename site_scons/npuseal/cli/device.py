"""`npuseal device`."""

from pathlib import Path

import click

from npuseal.cli import json_option, print_json
from npuseal.cli.options import PATH
from npuseal.devices.probe import Probe, probe_device
from npuseal.devices.survey import NODE
from npuseal.project import Project
from npuseal.text import format_facts, printable


@click.group()
def device() -> None:
    """Look at a live device."""


@device.command()
@click.argument("url")
@click.option("--target", "name", metavar="NAME", help="Write this target's whole file, not only a [device] table.")
@click.option("--out", type=PATH, metavar="FILE", help="A new file for the pins.")
@json_option
def probe(url: str, name: str | None, out: Path | None, as_json: bool) -> None:
    """Read a device, changing nothing, and write its pins for review.

    URL is adb://SERIAL or ssh://[USER@]HOST[:PORT].
    """
    found = probe_device(url, Project.here().target(name) if name else None, out)
    seen, profile, problems = found.seen, found.profile, found.problems
    if as_json:
        pins = profile.model_dump(mode="json", exclude_defaults=True)
        report = {"url": url, "origin": seen.origin, "seen": seen.model_dump(), "pins": pins, "problems": problems}
        read = {"tim_vx": found.tim_vx, "newest_nbg_version": found.newest_nbg_version}
        print_json(report | read | {"not_checked": found.not_checked})
        return
    lines = [format_facts(url, _facts(found)), *(f"A run would be refused. {text}" for text in problems)]
    lines += [f"Not checked: {text}" for text in found.not_checked]
    if out:
        place = f"move it to toolchains/targets/{name}.toml" if name else "put it in your target's file"
        lines.append(f"Wrote {out}. Review it, then {place}.")
    else:
        click.echo(found.toml, nl=False)
    click.echo(printable("\n".join(lines)), err=not out)


def _facts(found: Probe) -> dict[str, str]:
    profile, seen, node = found.profile, found.seen, found.seen.node
    return {
        "kind": f"the virtual device, not hardware: {seen.virtual_signs[0]}" if seen.virtual_signs else seen.machine,
        "serial": seen.serial or "none found",
        "kernel": seen.kernel,
        profile.node or NODE: f"{node.mode} {node.major}:{node.minor}" if node else "missing",
        "held by": ", ".join(seen.holders) or f"no process that user {seen.user} can see",
        "driver": f"{seen.driver_version or 'version unknown'}, {len(seen.parameters)} parameters",
        "libraries": f"{seen.library_version or 'version unknown'}, {len(seen.libraries)} hashed",
        "NBG versions": f"up to {found.newest_nbg_version:#010x}" if found.newest_nbg_version else "unknown",
        "TIM-VX": f"the vtables of {found.tim_vx}" if found.tim_vx else "none that can be read",
        "kernel alerts": "the log cannot be read" if seen.alerts is None else str(len(seen.alerts)),
        "temperature": ", ".join(f"{zone}: {value:g} °C" for zone, value in seen.temperature.items()) or "no sensor",
    }
