"""Archives shaped like vendors' packages. Their libraries are really compiled, and none of them can make an NBG."""

import gzip
import io
import json
import subprocess
import sys
import tarfile
import zipfile

from binaries import NATIVE, compiled
from bundles import DEFAULTS
from npuseal.schema import sha256
from npuseal.sdk.inspection import draft_review, inspect
from npuseal.sdk.inventory import PROFILE_KEYS, Words
from npuseal.sdk.review import Interface, PackageSource, format_review
from npuseal.tools import Tool, built_once

WAVE = DEFAULTS.target("wave")
SOURCE = PackageSource(location="https://vendor.example/sdk.zip", date="2026-01-31", http={"etag": '"a1"'})
INTERFACE = Interface(input="a graph", output="one NBG", errors="it returns false", partial_output="none")
COMPILE_TO_BINARY = "_ZN3tim2vx9GraphImpl15CompileToBinaryEPvPm"


def entry(name, kind, target=""):
    header = tarfile.TarInfo(name)
    header.type, header.linkname = kind, target
    return header


def tar(files, *entries, dialect=tarfile.PAX_FORMAT):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=dialect) as archive:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
        for header in entries:
            archive.addfile(header)
    return stream.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED, mode=0o100644):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in files.items():
            header = zipfile.ZipInfo()
            header.filename, header.compress_type, header.external_attr = name, method, mode << 16
            archive.writestr(header, data)
    return stream.getvalue()


def gzipped(data):
    return gzip.compress(data, compresslevel=1, mtime=0)


def image_config(layers):
    return json.dumps({"rootfs": {"diff_ids": [f"sha256:{sha256(layer)}" for layer in layers]}}).encode()


def oci_files(*layers, pack=gzipped, config=None):
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(data):
        files[f"blobs/sha256/{sha256(data)}"] = data
        return {"digest": f"sha256:{sha256(data)}", "size": len(data)}

    manifest = {"layers": [blob(pack(layer)) for layer in layers], "config": blob(config or image_config(layers))}
    files["index.json"] = json.dumps({"manifests": [blob(json.dumps(manifest).encode())]}).encode()
    return files


def saved_files(*layers):
    config, named = image_config(layers), {f"{number}/layer.tar": layer for number, layer in enumerate(layers)}
    manifest = [{"Config": f"{sha256(config)}.json", "Layers": list(named)}]
    return named | {f"{sha256(config)}.json": config, "manifest.json": json.dumps(manifest).encode()}


def c_source(defines="nothing", holds="", reads=""):
    lookup = f'getenv("{reads}") != 0' if reads else "0"
    return f'#include <stdlib.h>\nconst char held[] = "{holds}";\nint {defines}(void) {{ return {lookup}; }}\n'


def library(soname, needs=None, compiler=NATIVE, **source):
    flags = f"-shared -Wl,-soname,{soname}"
    return compiled(flags, source=c_source(**source), compiler=compiler, library=needs)


def driver(version="6.4.22:1000001", reads="VIV_GPU_FILE", needs=None):
    return library("libGAL.so", needs, holds=f"$VERSION${version}$", reads=reads)


def tim_vx(ovxlib="1.2.26", defines=COMPILE_TO_BINARY):
    return library("libtim-vx.so", "libOpenVX.so.1", defines=defines, holds=f"OVXLIB_VERSION=={ovxlib}")


def shader_compiler(version="6.4.22:1000001"):
    source = c_source(defines="main", holds=f"$VERSION${version}$", reads="VIV_GPU_FILE")
    return compiled("-static -s", source=source, compiler=NATIVE)


def profile(chip=WAVE.chip, **changes):
    words = Words.of(chip)._replace(**changes)
    return "".join(f"{key} = {word:#x};\n" for key, word in zip(PROFILE_KEYS, words, strict=True)).encode()


def papers(chip=WAVE.chip):
    headers = {f"include/tim/vx/{name}.h": b"#pragma once\n" for name in ("context", "graph", "tensor")}
    return headers | {"LICENSE": b"For tests.\n", "chip.config": profile(chip)}


def good_files():
    """These pass every static gate for the Wave."""
    return papers() | {
        "lib/libtim-vx.so": tim_vx(),
        "lib/libOpenVX.so.1.3.0": library("libOpenVX.so.1", "libGAL.so", defines="vxGenerateNBG"),
        "lib/libGAL.so": driver(),
    }


def package(folder, files):
    """A tarball in a ZIP. A file that is None is left out."""
    path = folder / "package.zip"
    path.write_bytes(zipped({"sdk.tgz": gzipped(tar({name: data for name, data in files.items() if data}))}))
    return path


def reviewed(archive, target=WAVE, **changes):
    """The path of a review file: the draft, as a reviewer would complete it."""
    draft = draft_review(inspect(archive, target, source=SOURCE), target)
    changes = {key: value(getattr(draft, key)) if callable(value) else value for key, value in changes.items()}
    path = archive.with_name("contract.toml")
    path.write_text(format_review(draft.model_copy(update={"interface": INTERFACE} | changes)))
    return path


def statuses(evidence):
    return {gate.name: gate.status for gate in evidence.gates}


def findings(evidence):
    return "\n".join(finding for gate in evidence.gates for finding in gate.findings)


def real_wheel():
    """Fetched by its hash, once for each NPUSEAL_HOME."""
    (pinned,) = Tool.TIM_VX_SDK.packages()

    def fetch(folder):
        (folder / "wanted.txt").write_text("{name}=={version} --hash=sha256:{sha256}\n".format_map(pinned))
        command = [
            *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"),
            *("--python-version=3.10", "--implementation=cp", "--abi=cp310", "--platform=manylinux2010_x86_64"),
            *("--require-hashes", "--requirement", folder / "wanted.txt", "--dest", folder),
        ]
        subprocess.run(command, check=True, timeout=600)

    return next(built_once("wheel", [pinned["sha256"]], fetch).glob("*.whl"))
