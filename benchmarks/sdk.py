"""./run python benchmarks/sdk.py: `npuseal sdk inspect` on a 4 GB nested archive, beside the standard tools.

It needs tar, gzip, unzip and sha256sum, and 20 GB under TMPDIR.
"""

import gzip
import hashlib
import io
import json
import os
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

from measure import once, report

from npuseal.tools import Tool, require

PART_BYTES = 250_000_000
LAYERS = (14, 2)  # in parts: as in vendors' images, one layer has 3.5 GB
# Unpack each level, and hash each file at every level, as an inspection does.
STANDARD = """
mkdir unpacked; cd unpacked; sha256sum ../image.tar; tar xf ../image.tar; sha256sum blobs/sha256/*
for blob in $(find blobs -size +1M); do
  mkdir layer; gzip -dc $blob > layer.tar; rm $blob; sha256sum layer.tar; tar xf layer.tar -C layer
  rm layer.tar; cd layer; sha256sum outer.zip; unzip -q outer.zip; rm outer.zip
  sha256sum inner.zip; unzip -q inner.zip; rm inner.zip; find . -type f -exec sha256sum {} +
  cd ..; rm -r layer
done
"""


def digest(path: Path) -> str:
    with path.open("rb") as stream:
        return f"sha256:{hashlib.file_digest(stream, 'sha256').hexdigest()}"


def make_layer(folder: Path, parts: int) -> tuple[Path, str]:
    """A ZIP in a ZIP in a gzipped TAR: the vendor's libraries, deflated, and noise for bulk."""
    inner, outer, plain, packed = (folder / name for name in ("inner.zip", "outer.zip", "plain", f"layer{parts}"))
    with zipfile.ZipFile(inner, "w") as archive:
        for part in range(parts):
            for library in (require(Tool.TIM_VX_SDK) / "lib").iterdir():
                archive.write(library, f"{part}/lib/{library.name}", zipfile.ZIP_DEFLATED, 1)
            for number in range(250):
                archive.writestr(f"{part}/data/{number}", os.urandom(PART_BYTES // 250 - 70_000))
    with zipfile.ZipFile(outer, "w") as archive:
        archive.write(inner, inner.name)
    inner.unlink()
    with tarfile.open(plain, "w") as layer:
        layer.add(outer, outer.name)
    outer.unlink()
    with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=0) as sink:
        shutil.copyfileobj(source, sink, 1 << 20)
    diff_id = digest(plain)
    plain.unlink()
    return packed, diff_id


def make_image(folder: Path) -> Path:
    with tarfile.open(folder / "image.tar", "w") as image:

        def document(value: object, name: str = "") -> dict[str, object]:
            data = json.dumps(value).encode()
            hashed = hashlib.sha256(data).hexdigest()
            header = tarfile.TarInfo(name or f"blobs/sha256/{hashed}")
            header.size = len(data)
            image.addfile(header, io.BytesIO(data))
            return {"digest": f"sha256:{hashed}", "size": len(data)}

        layers, diff_ids = [], []
        for parts in LAYERS:
            packed, diff_id = make_layer(folder, parts)
            layers.append({"digest": (hashed := digest(packed)), "size": packed.stat().st_size})
            diff_ids.append(diff_id)
            image.add(packed, f"blobs/{hashed.replace(':', '/')}")
            packed.unlink()
        manifest = document({"config": document({"rootfs": {"diff_ids": diff_ids}}), "layers": layers})
        document({"manifests": [manifest]}, "index.json")
        document({"imageLayoutVersion": "1.0.0"}, "oci-layout")
    return folder / "image.tar"


def main(folder: Path) -> None:
    image = make_image(folder)
    standard = once(["sh", "-e", "-c", STANDARD], folder)
    cost = once(["npuseal", "sdk", "inspect", image, "--target", "wave"], folder, statuses=(3,))
    work, megabytes = f"inspecting {image.stat().st_size / 1e9:.2f} GB", cost.mib * 2**20 / 1e6
    ratio = cost.seconds / standard.seconds
    report(work, f"{megabytes:.0f} MB", "under 200 MB", met=megabytes < 200)
    report(work, f"{cost.seconds:.0f} s, {ratio:.2f} times {standard.seconds:.0f} s", "at most 3 times", met=ratio <= 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
