"""One Conan package for each conda-forge lock in toolchains/locks; the lock's name is the package's.

A lock may also pin Debian packages, for programs that conda-forge lacks.
"""

import asyncio
import hashlib
import io
import os
import shutil
import subprocess
import tarfile
import tomllib
from pathlib import Path

import rattler
from conan import ConanFile
from conan.errors import ConanException
from rattler.package_streaming import download_to_writer
from rich.console import Console
from rich.progress import DownloadColumn, Progress

UNUSED = (
    "conda-meta",  # records download addresses and the folder of this install
    "share",
    "debian/usr/share",
    "*/sysroot/usr/share",
    "*/sysroot/usr/lib64/locale",
    "*/sysroot/usr/lib64/gconv",
    "lib/gcc/*/*/specs",  # makes GCC write this folder into every program's RPATH
)


class Download:
    """A file that hashes and reports what is written to it."""

    def __init__(self, stream, progress: Progress, name: str, size: int) -> None:  # noqa: ANN001
        self.stream, self.progress, self.digest = stream, progress, hashlib.sha256()
        self.task = progress.add_task(name, total=size)

    def write(self, chunk: bytes) -> int:
        self.digest.update(chunk)
        self.progress.advance(self.task, len(chunk))
        return self.stream.write(chunk)


def debian_mirror() -> str:
    mirrors = os.environ.get("NPUSEAL_DEBIAN_MIRROR", "").split()
    if not mirrors and shutil.which("apt-get"):
        query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
        mirrors = subprocess.run(query, capture_output=True, text=True, check=False).stdout.split()
    if not mirrors:
        raise ConanException("some of these tools come from Debian: set NPUSEAL_DEBIAN_MIRROR to one of its mirrors")
    return mirrors[0].rstrip("/")


def unpack_deb(package: bytes, folder: Path) -> None:
    """The files are the last member of an `ar` archive, whose hash is already checked."""
    with tarfile.open(fileobj=io.BytesIO(package[package.index(b"data.tar.xz") + 60 :]), mode="r|xz") as files:
        files.extractall(folder, filter="tar")


class CondaEnvironment(ConanFile):
    version = "1.0"
    package_type = "application"
    settings = "os", "arch"

    def export(self) -> None:
        lock = Path(self.recipe_folder).parents[1] / "toolchains" / "locks" / f"{self.name}.toml"
        shutil.copyfile(lock, Path(self.export_folder, "lock.toml"))

    def package(self) -> None:
        lock = tomllib.loads(Path(self.recipe_folder, "lock.toml").read_text())
        asyncio.run(self._install(lock["package"], lock.get("debian", [])))
        for pattern in UNUSED:
            for path in list(Path(self.package_folder).glob(pattern)):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def package_info(self) -> None:
        self.cpp_info.includedirs = self.cpp_info.libdirs = []  # only its programs are for use

    async def _install(self, packages: list[dict], debian: list[dict]) -> None:
        with Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as bar:
            records = [await self._record(package, bar) for package in packages]
            for package in debian:
                path = await self._download(f"{debian_mirror()}/{package['path']}", package, bar)
                unpack_deb(path.read_bytes(), Path(self.package_folder, "debian"))
        await rattler.install(
            records,
            target_prefix=self.package_folder,
            cache_dir=Path(self.build_folder, "unpacked"),
            # The same bytes on every machine, so that the package can be moved between them.
            alternative_target_prefix="/opt/npuseal-tools",
            execute_link_scripts=False,
            show_progress=False,
        )

    async def _record(self, package: dict, progress: Progress) -> rattler.RepoDataRecord:
        channel = rattler.Channel(os.environ.get("NPUSEAL_CONDA_CHANNEL", "conda-forge")).base_url
        name = "{name}-{version}-{build}{extension}".format_map(package)
        path = await self._download(f"{channel.rstrip('/')}/{package['subdir']}/{name}", package, progress)
        build = rattler.BuildString(package["build"])
        record = rattler.PackageRecord(package["name"], package["version"], build, 0, package["subdir"])
        return rattler.RepoDataRecord(record, name, path.as_uri(), channel)

    async def _download(self, url: str, package: dict, progress: Progress) -> Path:
        path = Path(self.build_folder, url.rpartition("/")[2])
        with path.open("wb") as stream:
            download = Download(stream, progress, package["name"], package["size"])
            await download_to_writer(rattler.Client(timeout=600), url, download)
        if (found := download.digest.hexdigest()) != package["sha256"]:
            raise ConanException(f"{path.name}: expected SHA-256 {package['sha256']}, downloaded {found}")
        return path
