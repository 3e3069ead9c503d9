"""Put approved bundles into images, and look after them there."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import click

from npuseal.cli import json_option, print_facts, print_json
from npuseal.cli.options import PATH, accept_option, prefix_option, sandbox_option, trust_option
from npuseal.project import Project
from npuseal.publish import commands
from npuseal.publish.place import Place, parse_mounts
from npuseal.text import count, printable

image_option = click.option("--image", "path", type=PATH, required=True, help="A root file system, or a disk.")


def place_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command a `place`, in place of `path` and the options that say where in it."""

    @prefix_option
    @click.option("--partition", type=click.IntRange(1), metavar="N", help="Of a disk. Default: the root partition.")
    @click.option("--mount", multiple=True, metavar="/FOLDER=FILE", help="Another partition; of a disk, FILE:N.")
    @functools.wraps(command)
    def with_place(path: Path, prefix: str, partition: int | None, mount: tuple[str, ...], **others: object) -> None:
        command(place=Place(path, prefix, partition, parse_mounts(mount)), **others)

    return with_place


@click.group()
def image() -> None:
    """Make an image to try publishing on."""


@image.command()
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--target", default="sim", show_default=True, help="The target to record in it.")
def new(folder: Path, target: str) -> None:
    """Write the virtual device's root file system."""
    commands.new_image(Project.here(), folder, target)
    facts = {"note": "its TIM-VX, OpenVX and VIPLite are bridges to the simulator, and are of no use on hardware"}
    print_facts(f"Wrote {folder}, for {target}", facts | {"next": f"npuseal publish BUNDLE --image {folder}"})


@click.command()
@click.argument("bundles", metavar="BUNDLE...", nargs=-1, required=True, type=PATH)
@image_option
@click.option("--target", help="The image's target, if it has none recorded yet.")
@trust_option
@place_options
@click.option("--allow-older", is_flag=True, help="Accept a lower release number than the image has.")
@click.option("--approval-only", is_flag=True, help="Renew published versions' approvals; leave `current` alone.")
@click.option("--verity", is_flag=True, help="Append a dm-verity hash tree to a squashfs image.")
@click.option("--base", type=PATH, metavar="DIR", help="Make a new squashfs image from this root file system.")
@accept_option
@sandbox_option
@json_option
def publish(
    bundles: tuple[Path, ...],
    place: Place,
    target: str | None,
    trust_file: Path | None,
    allow_older: bool,
    approval_only: bool,
    verity: bool,
    base: Path | None,
    accept: tuple[str, ...],
    sandbox: str,
    as_json: bool,
) -> None:
    """Install approved bundles into an image, all of them or none."""
    publication = commands.publish(
        Project.here(),
        bundles,
        place,
        trust_file=trust_file,
        target=target,
        allow_older=allow_older,
        approval_only=approval_only,
        verity=verity,
        base=base,
        accept=accept,
        sandbox=sandbox,
    )
    if as_json:
        print_json({"verdict": "pass", **publication.as_json()})
    else:
        click.echo(publication.describe())


@click.command()
@click.argument("path", type=PATH)
@trust_option
@place_options
@sandbox_option
@json_option
def audit(place: Place, trust_file: Path | None, sandbox: str, as_json: bool) -> None:
    """Check everything published in a folder or image again."""
    path, audited = place.image, commands.audit(Project.here(), place, trust_file, sandbox)
    record, problems = audited.record, audited.found.problems
    if as_json:
        found = {"record": record.model_dump(), "problems": [each.model_dump() for each in problems]}
        print_json({"verdict": "fail" if problems else "pass", **audited.as_json(), **found})
    elif problems:
        lines = [f"{path} fails its audit", *(each.describe() for each in problems), *audited.found.describe()]
        click.echo(printable("\n  ".join(lines)))
    else:
        graphs = {name: f"{each.current} ({len(each.published)} published)" for name, each in record.graphs.items()}
        loading = "but not everything could be checked" if audited.found.not_checked else "and loads"
        title = f"{path} ({record.target}) passes: every file is whole and approved, {loading}"
        click.echo(audited.describe_as(title, graphs))
    sys.exit(1 if problems else 0)


@click.command()
@click.argument("graph")
@image_option
@trust_option
@place_options
@click.option("--as-recorded", is_flag=True, help="Follow the image's record, even against the signed release numbers.")
def rollback(graph: str, place: Place, trust_file: Path | None, as_recorded: bool) -> None:
    """Make a graph's previous version current again."""
    done = commands.rollback(Project.here(), graph, place, trust_file, as_recorded=as_recorded)
    click.echo(done.describe_as(f"Rolled back in {place.image}", {graph: done.digest}))


@click.command()
@click.argument("graphs", metavar="[GRAPH]...", nargs=-1)
@image_option
@click.option("--keep", type=click.IntRange(0), default=0, show_default=True, help="Earlier versions to keep.")
@trust_option
@place_options
@json_option
def prune(graphs: tuple[str, ...], place: Place, keep: int, trust_file: Path | None, as_json: bool) -> None:
    """Remove old versions from an image, and never a current one."""
    done = commands.prune(Project.here(), graphs, place, keep, trust_file)
    if as_json:
        print_json({"verdict": "pass", **done.as_json()})
        return
    removed = count(sum(map(len, done.removed.values())), "old version")
    title = f"Removed {removed} from {place.image}" if done.removed else f"Nothing to remove from {place.image}"
    facts = {graph: "\n".join(digests) for graph, digests in done.removed.items()}
    click.echo(done.describe_as(title, facts))
