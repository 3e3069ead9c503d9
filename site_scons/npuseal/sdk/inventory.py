"""What a package was found to hold. A path runs through its archives, as in `sdk.zip//tools.tgz//lib/libGAL.so`."""

import re
from typing import Literal, NamedTuple

from pydantic import Field

from npuseal.schema import Bytes, Model
from npuseal.sdk.review import Checksum
from npuseal.targets.target import Chip

Role = Literal["tim-vx", "ovxlib", "openvx", "driver", "simulator", "shader compiler", "viplite", "other"]
PROFILE_VARIABLE, SIMULATOR_VARIABLE = "VIV_GPU_FILE", "VSIMULATOR_CONFIG"
# The libraries that can turn a graph into an NBG, from the highest, and the headers that a program needs for each.
HEADERS: dict[Role, tuple[str, ...]] = {
    "tim-vx": ("tim/vx/context.h", "tim/vx/graph.h", "tim/vx/tensor.h"),
    "ovxlib": ("vsi_nn_pub.h",),
    "openvx": ("VX/vx.h",),
}
PROFILE_KEYS = ("chipModel", "chipRevision", "productID", "ecoID", "customerID")
PROFILE_LINE = re.compile(r"\s*(\w+)\s*=\s*0[xX]0*([0-9a-fA-F]{1,8})\s*")
COMMENT = re.compile(r"(?:#|//).*|(?s:/\*.*?\*/)")


class Archive(Checksum):
    format: str


class Component(Model):
    """An ELF file."""

    machine: str
    linkage: Literal["static", "dynamic"]
    role: Role
    versions: dict[str, tuple[str, ...]]  # by what they are versions of: sdk, runtime, ovxlib or viplite
    reads: tuple[str, ...]  # of the two variables that choose a chip
    soname: str = ""
    needed: tuple[str, ...] = ()
    closure: tuple[str, ...] = ()  # the package's libraries that it needs, directly or not
    missing: tuple[str, ...] = ()  # those that neither the package nor any Linux has
    problem: str = ""  # why its tables were not read


class Words(NamedTuple):
    """A `.config` file's."""

    model: int
    revision: int
    product_id: int
    eco_id: int
    customer_id: int

    @classmethod
    def of(cls, chip: Chip) -> "Words":
        return cls(chip.model, chip.revision, chip.product_id, chip.eco_id, chip.customer_id)

    @classmethod
    def parse(cls, data: Bytes) -> "Words | None":
        """In any order, with or without comments and a byte order mark."""
        *lines, rest = COMMENT.sub("", bytes(data).decode("utf-8-sig", "replace")).split(";")
        found = [(line[1], line[2]) for line in map(PROFILE_LINE.fullmatch, lines) if line]
        if rest.strip() or len(found) != len(lines) or sorted(key for key, _ in found) != sorted(PROFILE_KEYS):
            return None
        return cls(*(int(dict(found)[key], 16) for key in PROFILE_KEYS))

    def encode(self) -> bytes:
        """The one form that the vendor's libraries are known to read."""
        return "".join(f"{key} = {word:#x};\n" for key, word in zip(PROFILE_KEYS, self, strict=True)).encode()

    def match(self, chip: Chip) -> bool:
        """A live chip's revision may differ from its profile's in the last digit."""
        same_revision = (self.revision ^ chip.revision) & 0xFFF0 == 0
        return same_revision and self._replace(revision=chip.revision) == Words.of(chip)

    def describe(self) -> str:
        return ", ".join(f"{key} {word:#x}" for key, word in zip(PROFILE_KEYS, self, strict=True))


class Inventory(Model):
    package: Checksum
    archives: dict[str, Archive]  # the package's own path is ""
    unread: dict[str, str]  # the format of each
    files: dict[str, Checksum]  # those below, and whatever else the review lists
    components: dict[str, Component]
    profiles: dict[str, Words]
    headers: tuple[str, ...]
    licences: tuple[str, ...]
    releases: dict[str, str] = Field(default={})  # of wheels and IDEs, which say nothing of the SDK inside

    def checksum(self, path: str) -> Checksum | None:
        archive = self.archives.get(path)
        return Checksum(size=archive.size, sha256=archive.sha256) if archive else self.files.get(path)
