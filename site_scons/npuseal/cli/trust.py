"""Make keys, say whose count, and approve and revoke bundles."""

import os
import shlex
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from npuseal.cli import json_option, print_facts, print_json
from npuseal.cli.options import PATH, accept_option, trust_option
from npuseal.errors import InputError
from npuseal.project import Project
from npuseal.publish import approve as approving
from npuseal.publish import trust_file as trusting
from npuseal.publish.keys import create_key
from npuseal.publish.signers import is_held_elsewhere
from npuseal.text import count, printable
from npuseal.trust.approval import MAX_RELEASE, Approval
from npuseal.trust.document import MAX_SIGNERS, TRUST_FILE

PASSPHRASE = "NPUSEAL_KEY_PASSPHRASE"  # noqa: S105 - the variable's name

threshold_option = click.option(
    "--threshold", type=click.IntRange(1, MAX_SIGNERS), help="How many keys must approve a bundle."
)


@click.command()
@click.option("--out", required=True, metavar="NAME", help="Write NAME.key and NAME.pub.")
@click.option("--passphrase", is_flag=True, help=f"Encrypt the key: asks for a passphrase, or takes ${PASSPHRASE}.")
def keygen(out: str, passphrase: bool) -> None:
    """Make a key to approve bundles with."""
    made = create_key(out, partial(_passphrase, confirm=True) if passphrase else None)
    facts = {
        "key": made.id,
        "secret": f"{made.private}, with {'a' if passphrase else 'no'} passphrase; keep it out of version control",
        "next": _command("trust", "add", made.public),
    }
    print_facts(f"Made {made.private} and {made.public}", facts)


@click.group()
def trust() -> None:
    """Say whose approvals count."""


@trust.command()
@click.argument("public_key", metavar="NAME.pub|ADDRESS")
@trust_option
@threshold_option
def add(public_key: str, trust_file: Path | None, threshold: int | None) -> None:
    """Trust a public key. Creates the trust file if need be."""
    project = Project.here()
    added = trusting.add_key(project, public_key, trust_file, threshold, _passphrase)
    needed, known = added.trust.threshold, len(added.trust.by_id)
    if needed > known:
        following = f"trust {needed - known} more key(s); until then no approval is enough"
    else:
        following = _command(
            "approve", "BUNDLE", "--key", public_key.removesuffix(".pub") + ".key" * public_key.endswith(".pub")
        )
    facts = {"key": added.key.id, "threshold": f"{needed} of {known} key(s)", "next": following}
    verb = "now trusts" if added.is_new else "already trusts"
    print_facts(f"{project.show(added.path)} {verb} {added.key.name}", facts)


@trust.command()
@click.argument("key", metavar="NAME|ID|NAME.pub")
@trust_option
@threshold_option
def remove(key: str, trust_file: Path | None, threshold: int | None) -> None:
    """Stop trusting a key. What it approved must be approved again."""
    project = Project.here()
    removed = trusting.remove_key(project, key, trust_file, threshold)
    needed, known = removed.trust.threshold, len(removed.trust.by_id)
    following = "approve what this key approved with another, and publish it again"
    facts = {"key": removed.key.id, "threshold": f"{needed} of {known} key(s)"}
    facts["next"] = f"trust {needed - known} more key(s), then {following}" if needed > known else following
    print_facts(f"{project.show(removed.path)} no longer trusts {removed.key.name}", facts)


@trust.command("list")
@trust_option
@json_option
def list_(trust_file: Path | None, as_json: bool) -> None:
    """Show the trusted keys and the revoked bundles."""
    found = trusting.read_trust(Project.here(), trust_file)
    if as_json:
        keys = [{"name": key.name, "id": key.id, "kind": key.kind} for key in found.by_id.values()]
        print_json(found.model_dump(mode="json") | {"keys": keys})
        return
    facts = {
        "key": "\n".join(f"{key.id} {key.kind:7} {key.name}" for key in found.by_id.values()),
        "revoked": "\n".join(f"{each.bundle} {each.reason}".rstrip() for each in found.revocations),
    }
    title = f"An approval needs {found.threshold} of {len(found.by_id)} key(s)"
    print_facts(title + ", and the same policy" * found.same_policy, {k: text for k, text in facts.items() if text})


@click.command()
@click.argument("bundle", type=PATH)
@click.option("--key", required=True, metavar="KEY", help="A private key's file, env:NAME, hsm:ID, or a cloud key.")
@click.option(
    "--release",
    type=click.IntRange(1, MAX_RELEASE),
    help="The release number. Default: that of the approval beside the bundle, else 1.",
)
@accept_option
@json_option
def approve(bundle: Path, key: str, release: int | None, accept: tuple[str, ...], as_json: bool) -> None:
    """Check a bundle again, and sign an approval beside it."""
    signed = approving.approve(Project.here(), bundle, key, _passphrase, release, accept)
    approval, old = signed.approval, signed.superseded
    if as_json:
        outcome = {"approval": str(signed.path), "changed": signed.changed, "moved_aside": old and str(old.path)}
        print_json({"verdict": "pass", **asdict(approval), "signers": signed.signers, **outcome})
        return
    facts = {
        "sha256": approval.bundle,
        "run": signed.grounds,
        **({"which": signed.stand_in} if signed.stand_in else {}),
        "evidence": f"the hashes of {count(len(approval.evidence), 'file')} are signed too",
        "approval": str(signed.path),
        "signed by": ", ".join(each[:16] for each in signed.signers),
    }
    if approval.accepted:
        facts["accepted"] = ", ".join(approval.accepted)
    if old:
        facts["moved"] = f"the approval {_contrast(old.approval, approval)} is now {old.path}"
    facts["next"] = _command("publish", bundle, "--image", "PATH")
    if not signed.is_key_trusted:
        public = key if is_held_elsewhere(key) else key[:-4] + ".pub" if key.endswith(".key") else "NAME.pub"
        facts["next"] = f"{_command('trust', 'add', public)}, as {TRUST_FILE} does not hold this key\n{facts['next']}"
    what = f"{bundle}: {approval.graph} for {approval.target}, release {approval.release}"
    print_facts(f"Approved {what}" if signed.changed else f"This key has already approved {what}", facts)


@click.command()
@click.argument("bundle", metavar="BUNDLE|DIGEST")
@trust_option
@click.option("--reason", default="", help="Shown whenever the bundle is refused.")
def revoke(bundle: str, trust_file: Path | None, reason: str) -> None:
    """Withdraw a bundle, whoever approved it."""
    project = Project.here()
    revoked = trusting.revoke(project, bundle, trust_file, reason)
    if revoked.warning:
        click.echo(printable(f"npuseal: warning: {revoked.warning}"), err=True)
    following = "npuseal audit PATH finds it in an image, and npuseal rollback goes back from it"
    verb = "now revokes" if revoked.is_new else "already revokes"
    print_facts(f"{project.show(revoked.path)} {verb} {bundle}", {**revoked.digests, "next": following})


def _contrast(earlier: Approval, approval: Approval) -> str:
    if earlier.bundle != approval.bundle:
        return f"of an earlier build, as release {earlier.release},"
    if earlier.release != approval.release:
        return f"as release {earlier.release}"
    return "under another policy" if earlier.policy != approval.policy else "on other evidence"


def _passphrase(key: str, *, confirm: bool = False) -> bytes:
    text = os.environ.get(PASSPHRASE)
    if not text and sys.stdin and sys.stdin.isatty():
        text = click.prompt(f"Passphrase for {key}", hide_input=True, confirmation_prompt=confirm, err=True)
    if not text:
        raise InputError(f"{key}: a passphrase is needed, and there is no terminal to ask on", f"Set {PASSPHRASE}.")
    if len(passphrase := os.fsencode(text)) > 1023:  # OpenSSL's limit
        raise InputError(f"{key}: expected a passphrase of at most 1,023 bytes, found {len(passphrase):,}")
    return passphrase


def _command(*words: str | Path) -> str:
    return shlex.join(["npuseal", *map(str, words)])
