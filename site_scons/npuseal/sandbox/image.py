"""The one Docker image: the pinned glibc that the compilers run on. The same pins give the same bytes and ID."""

import io
import json
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from npuseal import files
from npuseal.project import fingerprint
from npuseal.schema import canonical, sha256
from npuseal.tools import Tool, built_once, require

GLIBC = ("ld-linux-x86-64.so.2", "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0")
CLOSED = ("dev", "sys")  # the engine fills these, so the image lets only root into them


@dataclass(frozen=True)
class DockerImage:
    tag: str  # holds the SHA-256 of the configuration, which is the image's ID
    layer: str
    archive: str


def make_image() -> DockerImage:
    folder = built_once("image", [Tool.GCC_X86_64.pin, fingerprint([Path(__file__)])], _build)
    return DockerImage(**json.loads(files.read(folder / "names.json")), archive=str(folder / "image.tar"))


def _build(folder: Path) -> None:
    """What `docker save` would write. Importing a bare layer would give a new ID each time."""
    [libraries] = require(Tool.GCC_X86_64).glob("*/sysroot/lib64")
    glibc = {f"lib64/{name}": files.read(libraries / name) for name in GLIBC}
    layer = _tar({**dict.fromkeys(CLOSED), "lib64": None, **glibc})
    digest = f"sha256:{sha256(layer)}"
    config = canonical(
        {"architecture": "amd64", "os": "linux", "config": {}, "rootfs": {"type": "layers", "diff_ids": [digest]}}
    )
    tag = f"npuseal:{sha256(config)}"
    manifest = canonical([{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}])
    files.write(folder / "image.tar", _tar({"manifest.json": manifest, "config.json": config, "layer.tar": layer}))
    files.write(folder / "names.json", canonical({"tag": tag, "layer": digest}))


def _tar(members: Mapping[str, bytes | None]) -> bytes:
    """None is a folder."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            member.mode, member.size = 0o700 if name in CLOSED else 0o755, len(content or b"")
            archive.addfile(member, io.BytesIO(content or b""))
    return stream.getvalue()
