"""Make keys, say whose count, and approve and revoke bundles."""

import contextlib
import os
import re
import shlex
import stat
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

import click

from npuseal import files
from npuseal.cli import json_option, print_facts, print_json
from npuseal.errors import InputError, RefusedError
from npuseal.execution.evidence import read_evidence
from npuseal.project import Project
from npuseal.publish.approve import approval_grounds
from npuseal.schema import sha256, validate
from npuseal.text import MAX_TEXT_BYTES, printable
from npuseal.trust import TRUST_FILE, Approval, Trust, approval_path, keys, parse_trust
from npuseal.trust.approval import MAX_RELEASE, sign, unchecked_claim
from npuseal.trust.document import MAX_SIGNERS, Key, Revocation
from npuseal.trust.envelope import parse_envelope
from npuseal.trust.evidence import evidence_folder

PASSPHRASE = "NPUSEAL_KEY_PASSPHRASE"  # noqa: S105 - the variable's name

trust_option = click.option(
    "--trust",
    "trust_file",
    type=click.Path(path_type=Path),
    default=lambda: Project.here().root / TRUST_FILE,
    metavar="FILE",
    help=f"The trust file. Default: the project's {TRUST_FILE}.",
)


@click.command()
@click.option("--out", required=True, metavar="NAME", help="Write NAME.key and NAME.pub.")
@click.option("--passphrase", is_flag=True, help=f"Encrypt the key: asks for a passphrase, or takes ${PASSPHRASE}.")
def keygen(out: str, passphrase: bool) -> None:
    """Make a key to approve bundles with."""
    name = out.removesuffix(".key")
    if name.rpartition("/")[2] in {"", ".", ".."}:
        raise InputError(f"--out: expected a name for the key, found {out!r}", "For example: --out release")
    private, public = Path(f"{name}.key"), Path(f"{name}.pub")
    secret, shared = keys.generate(_passphrase(private, confirm=True) if passphrase else None)
    _create_all({private: (secret, 0o600), public: (shared, 0o644)})
    facts = {
        "key": keys.key_id(keys.parse_public(shared, str(public))),
        "secret": f"{private}, with {'a' if passphrase else 'no'} passphrase; keep it out of version control",
        "next": _command("trust", "add", public),
    }
    print_facts(f"Made {private} and {public}", facts)


@click.group()
def trust() -> None:
    """Say whose approvals count."""


@trust.command()
@click.argument("public_key", metavar="NAME.pub", type=click.Path(path_type=Path))
@trust_option
@click.option("--threshold", type=click.IntRange(1, MAX_SIGNERS), help="How many keys must approve a bundle.")
def add(public_key: Path, trust_file: Path, threshold: int | None) -> None:
    """Trust a public key. Creates the trust file if need be."""
    public = keys.parse_public(files.read(public_key, MAX_TEXT_BYTES), str(public_key))
    key = Key(name=printable(public_key.stem)[:200], ed25519=public.hex())
    old, new = _update(trust_file, lambda t: t.with_key(key).model_copy(update={"threshold": threshold or t.threshold}))
    lacking = new.threshold - len(new.by_id)
    facts = {
        "key": key.id,
        "threshold": f"{new.threshold} of {len(new.by_id)} key(s)",
        "next": f"trust {lacking} more key(s); until then no approval is enough"
        if lacking > 0
        else _command("approve", "BUNDLE", "--key", public_key.with_suffix(".key")),
    }
    verb = "already trusts" if key.id in old.by_id else "now trusts"
    print_facts(f"{Project.here().show(trust_file)} {verb} {new.by_id[key.id].name}", facts)


@click.command()
@click.argument("bundle", type=click.Path(path_type=Path))
@click.option("--key", required=True, metavar="NAME.key", type=click.Path(path_type=Path), help="The private key.")
@click.option(
    "--release",
    type=click.IntRange(1, MAX_RELEASE),
    help="The release number. Default: that of the approval beside the bundle, else 1.",
)
@json_option
def approve(bundle: Path, key: Path, release: int | None, as_json: bool) -> None:
    """Check a bundle again, and sign an approval beside it."""
    project = Project.here()
    verified = project.verified(bundle)
    grounds = approval_grounds(project, verified, read_evidence(evidence_folder(bundle)))
    signer = keys.parse_private(files.read(key, MAX_TEXT_BYTES), str(key), lambda: _passphrase(key))
    path, aside, notes = approval_path(bundle), None, {}
    with files.locked(path.parent):
        earlier = files.read(path, MAX_TEXT_BYTES) if path.exists() else None
        claim = None if earlier is None else unchecked_claim(earlier, str(path))
        approval = Approval.of(verified, release or (claim.release if claim else 1))
        envelope = sign(approval, signer, earlier)
        signed = parse_envelope(envelope, str(path))
        before = None if earlier is None else parse_envelope(earlier, str(path))
        if earlier and claim and before and before.payload != signed.payload:
            # Named by its content, so that it never replaces a different one.
            aside = path.with_suffix(f".{sha256(earlier)[:16]}.json")
            files.write(aside, earlier)
            notes["moved"] = f"the approval {_contrast(claim, approval)} is now {aside}"
        if changed := before != signed:
            files.write(path, envelope)
    if as_json:
        outcome = {"approval": str(path), "changed": changed, "moved_aside": aside and str(aside)}
        print_json({"verdict": "pass", **asdict(approval), "signers": sorted(signed.signatures), **outcome})
        return
    facts = {
        "sha256": approval.bundle,
        "run": grounds,
        "approval": str(path),
        "signed by": ", ".join(each[:16] for each in sorted(signed.signatures)),
        **notes,
        "next": _command("publish", bundle, "--image", "PATH"),
    }
    what = f"{bundle}: {approval.graph} for {approval.target}, release {approval.release}"
    print_facts(f"Approved {what}" if changed else f"This key has already approved {what}", facts)


@click.command()
@click.argument("bundle", metavar="BUNDLE|DIGEST")
@trust_option
@click.option("--reason", default="", help="Shown whenever the bundle is refused.")
def revoke(bundle: str, trust_file: Path, reason: str) -> None:
    """Withdraw a bundle, whoever approved it."""
    digests, shown = _digests(bundle), Project.here().show(trust_file)
    if not trust_file.exists():  # a new file would leave the real one, and the bundle, as they were
        raise InputError(
            f"{shown}: expected a trust file, found none",
            "Name the one that you publish with: --trust FILE. `npuseal trust add` creates one.",
        )

    def change(trusted: Trust) -> Trust:
        for digest in digests.values():
            entry = validate(Revocation, {"bundle": digest, "reason": printable(reason)}, "--reason")
            trusted = trusted.with_revocation(entry)
        return trusted

    old, new = _update(trust_file, change)
    facts = {**digests, "next": "npuseal audit PATH finds it in an image, and npuseal rollback goes back from it"}
    print_facts(f"{shown} {'already revokes' if old == new else 'now revokes'} {bundle}", facts)


def _digests(argument: str) -> dict[str, str]:
    """What to revoke, each under a label. Nothing is verified: a bad bundle is the one to revoke."""
    from npuseal.bundle.seal import open_bundle

    if match := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", argument.lower()):
        return {"sha256": match[1]}
    if not (path := Path(argument)).exists():
        raise InputError(f"{argument}: expected a bundle, or all 64 digits of its SHA-256, found neither")
    data, beside = files.read(path), approval_path(path)
    digests = {"sha256": sha256(data)}
    try:
        open_bundle(data, argument)
    except (RefusedError, InputError) as error:
        # Damage changed the file's digest. The one that matters is the one that was approved.
        if beside.exists():
            with contextlib.suppress(RefusedError):
                approved = unchecked_claim(files.read(beside, MAX_TEXT_BYTES), str(beside)).bundle
                return digests | {"as approved": approved}
        if isinstance(error, InputError):
            raise
        sys.stderr.write(printable(f"npuseal: warning: {error.message}\nRevoke intact copies by their own digest.\n"))
    return digests


def _contrast(earlier: Approval, approval: Approval) -> str:
    if earlier.bundle != approval.bundle:
        return f"of an earlier build, as release {earlier.release},"
    return f"as release {earlier.release}" if earlier.release != approval.release else "under another policy"


def _update(path: Path, change: Callable[[Trust], Trust]) -> tuple[Trust, Trust]:
    """The trust file before and after."""
    real = Path(os.path.realpath(path))  # a link to a shared trust file stays a link
    real.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(real.parent):  # the folder, since the file is replaced
        exists = real.exists()
        old = parse_trust(files.read(path, MAX_TEXT_BYTES), str(path)) if exists else Trust()
        if (new := change(old)) != old:
            files.write(real, new.encode(), stat.S_IMODE(real.stat().st_mode) if exists else 0o644)
    return old, new


def _create_all(contents: Mapping[Path, tuple[bytes, int]]) -> None:
    """Every file or none, and never in the place of another."""
    with contextlib.ExitStack() as undo:
        for path, (data, mode) in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            except FileExistsError:
                raise InputError(f"{path} exists, and a key is never overwritten", "Choose another --out.") from None
            undo.callback(path.unlink)
            with os.fdopen(descriptor, "wb") as stream:
                stream.write(data)
            files.sync(path)
            files.sync(path.parent)
        undo.pop_all()


def _passphrase(key: Path, *, confirm: bool = False) -> bytes:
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
