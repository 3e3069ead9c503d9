"""Hold an OCI or `docker save` archive's manifests against the digests that were computed while it streamed by."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, Field, RootModel

from npuseal.errors import InputError
from npuseal.schema import parse_json
from npuseal.sdk.review import Checksum
from npuseal.sdk.stream import UnsoundError

NAMED_BY_DIGEST = re.compile(r"(?:blobs/sha256/)?([0-9a-f]{64})(?:\.json)?")
M = TypeVar("M", bound=BaseModel)


class Blob(NamedTuple):
    checksum: Checksum
    plain_sha256: str | None  # after decompression; None if that could not be done
    text: bytes  # if it may be one of an image's JSON documents


class Descriptor(BaseModel):
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    size: int

    @property
    def name(self) -> str:
        return f"blobs/{self.digest.replace(':', '/')}"


class Manifest(BaseModel):
    """Or an index, which has only `manifests`."""

    manifests: list[Descriptor] = []
    config: Descriptor | None = None
    layers: list[Descriptor] = []


class Saved(BaseModel):
    config: str = Field(alias="Config")
    layers: list[str] = Field(alias="Layers")


class RootFs(BaseModel):
    diff_ids: list[str]


class Config(BaseModel):
    rootfs: RootFs


@dataclass(frozen=True)
class OciImage:
    path: str
    blobs: Mapping[str, Blob]
    resolve: Callable[[str], str]  # `docker save` writes a repeated layer as a link

    @property
    def kind(self) -> str | None:
        if "oci-layout" in self.blobs:
            return "oci"
        return "docker-save" if self._is_saved else None

    def layers(self) -> set[str]:
        """Their names, once every digest has been found true."""
        for name, blob in self.blobs.items():
            if (named := NAMED_BY_DIGEST.fullmatch(name)) and named[1] != blob.checksum.sha256:
                raise UnsoundError(
                    self.path, f"{name} is named for another digest than its own, {blob.checksum.sha256}"
                )
        images = list(self._indexed()) if self.kind == "oci" else []
        if self._is_saved:
            images += [(each.config, each.layers) for each in self._parse(RootModel[list[Saved]], "manifest.json").root]
        if not images:
            raise UnsoundError(self.path, "it holds none of the images that it lists")
        for config, layers in images:
            expected = self._parse(Config, config).rootfs.diff_ids
            if len(expected) != len(layers):
                raise UnsoundError(self.path, f"{config} lists {len(expected)} layers, and its manifest {len(layers)}")
            for layer, digest in zip(layers, expected, strict=True):
                if (found := self._blob(layer).plain_sha256) and digest != f"sha256:{found}":
                    raise UnsoundError(self.path, f"the layer {layer}: expected {digest:.80}, found sha256:{found}")
        return {self.resolve(layer) for _, layers in images for layer in layers}

    @property
    def _is_saved(self) -> bool:
        text = self.blobs["manifest.json"].text if "manifest.json" in self.blobs else b""
        return text.lstrip().startswith(b"[") and b'"Layers"' in text

    def _indexed(self) -> Iterator[tuple[str, list[str]]]:
        waiting, seen = ["index.json"], set()
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                manifest = self._parse(Manifest, name)
                # An image for many platforms is saved with the blobs of one.
                present = (each for each in manifest.manifests if name == "index.json" or each.name in self.blobs)
                waiting += map(self._described, present)
                if manifest.config:
                    yield self._described(manifest.config), list(map(self._described, manifest.layers))

    def _described(self, descriptor: Descriptor) -> str:
        if (size := self._blob(descriptor.name).checksum.size) != descriptor.size:
            raise UnsoundError(self.path, f"{descriptor.name}: expected {descriptor.size:,} bytes, found {size:,}")
        return descriptor.name

    def _blob(self, name: str) -> Blob:
        if (blob := self.blobs.get(self.resolve(name))) is None:
            raise UnsoundError(self.path, f"the image lacks {name!r:.200}")
        return blob

    def _parse(self, model: type[M], name: str) -> M:
        try:
            return parse_json(model, self._blob(name).text, name)
        except InputError as error:
            raise UnsoundError(self.path, error.message) from None
