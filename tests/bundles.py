"""Take a real bundle, change one thing, and seal it again with every hash right."""

from npuseal.bundle.manifest import Claims
from npuseal.bundle.seal import open_bundle, seal
from npuseal.bundle.verify import verify
from npuseal.project import Project
from projects import REPOSITORY

DEFAULTS = Project(REPOSITORY)


def verified(data):
    bundle = open_bundle(data, "b.tar")
    return verify(bundle, DEFAULTS.target(bundle.manifest.target), DEFAULTS.policy)


def resealed(data, files=None, **claims):
    """A file given as None is left out, and one given as a function is passed through it."""
    bundle = open_bundle(data, "b.tar")
    members = {name: bytes(bundle.members[name]) for name in bundle.manifest.files}
    for name, change in (files or {}).items():
        members[name] = change(members[name]) if callable(change) else change
    kept = {name: getattr(bundle.manifest, name) for name in Claims.model_fields}
    return seal(Claims(**kept | claims), {name: content for name, content in members.items() if content is not None})


def flipped(data, offset):
    changed = bytearray(data)
    changed[offset] ^= 1
    return bytes(changed)
