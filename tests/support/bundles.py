"""Take a real bundle, change one thing, and seal it again with every hash right."""

from npuseal import __version__
from npuseal.bundle.manifest import Claims
from npuseal.bundle.provenance import RECORDS, Tools, records
from npuseal.bundle.seal import open_bundle, seal
from npuseal.bundle.verify import verify
from npuseal.project import Project
from npuseal.schema import sha256
from npuseal.tools import BUILD_TOOLS
from projects import REPOSITORY

DEFAULTS = Project(REPOSITORY)
TOOLS = Tools.of(__version__, (package for tool in BUILD_TOOLS for package in tool.packages()))


def verified(data):
    bundle = open_bundle(data, "b.tar")
    return verify(bundle, DEFAULTS.target(bundle.manifest.target), DEFAULTS.policy)


def resealed(data, files=None, tools=None, **claims):
    """A file given as None is left out, and one given as a function is passed through it."""
    bundle, files = open_bundle(data, "b.tar"), files or {}
    stated = Claims(**{name: getattr(bundle.manifest, name) for name in Claims.model_fields} | claims)

    def changed(members):
        for name, content in members.items():
            change = files.get(name, content)
            if change is not None:
                yield name, change(content) if callable(change) else change

    names = {*bundle.manifest.files, *files}.difference(RECORDS)
    members = dict(changed({name: bytes(bundle.members.get(name, b"")) for name in names}))
    hashes = bundle.manifest.files | {name: sha256(content) for name, content in members.items()}
    return seal(stated, members | dict(changed(records(stated, hashes, tools or TOOLS))))


def flipped(data, offset):
    changed = bytearray(data)
    changed[offset] ^= 1
    return bytes(changed)
