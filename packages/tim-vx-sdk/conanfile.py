"""TIM-VX's headers and the x86-64 simulator, taken as data out of VeriSilicon's wheel."""

import hashlib
import io
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

from conan import ConanFile
from conan.errors import ConanException

DRIVER = "vsi_sdk/prebuilt-sdk/x86_64_linux"
LIBRARIES = ("ArchModelSw", "CLC", "Emulator", "GAL", "NNArchPerf", "VSC", "vdtproxy")
FILES = {
    "vsi_sdk/build/install/lib/libtim-vx.so": "lib/libtim-vx.so",
    f"{DRIVER}/lib/libOpenVX.so.1.3.0": "lib/libOpenVX.so.1",
    f"{DRIVER}/include/CL/cl_viv_vx_ext.h": "include/CL/cl_viv_vx_ext.h",
    **{f"{DRIVER}/lib/lib{name}.so": f"lib/lib{name}.so" for name in LIBRARIES},
}
HEADERS = "vsi_sdk/build/install/"


class TimVxSdk(ConanFile):
    version = "1.0"
    package_type = "shared-library"
    settings = "os", "arch"

    def export(self) -> None:
        lock = Path(self.recipe_folder).parents[1] / "toolchains" / "locks" / f"{self.name}.toml"
        shutil.copyfile(lock, Path(self.export_folder, "lock.toml"))

    def package(self) -> None:
        lock = tomllib.loads(Path(self.recipe_folder, "lock.toml").read_text())
        with zipfile.ZipFile(self._download(lock["package"][0])) as wheel:
            archive = wheel.read(lock["archive"])
        if (found := hashlib.sha256(archive).hexdigest()) != lock["archive_sha256"]:
            raise ConanException(f"{lock['archive']}: expected SHA-256 {lock['archive_sha256']}, found {found}")
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r|gz") as sdk:
            for member in sdk:
                is_header = member.name.startswith(HEADERS) and member.name.endswith(".h")
                if name := member.name.removeprefix(HEADERS) if is_header else FILES.get(member.name):
                    path = Path(self.package_folder, name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(sdk.extractfile(member).read())

    def package_info(self) -> None:
        self.cpp_info.libs = ["tim-vx"]
        self.runenv_info.define_path("VIVANTE_SDK_DIR", self.package_folder)  # for the shader compiler's header

    def _download(self, package: dict) -> Path:
        requirement = Path(self.build_folder, "requirement.txt")
        requirement.write_text("{name}=={version} --hash=sha256:{sha256}\n".format_map(package))
        command = [
            *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"),
            *("--python-version=3.10", "--implementation=cp", "--abi=cp310", "--platform=manylinux2010_x86_64"),
            *("--require-hashes", "--requirement", requirement, "--dest", self.build_folder),
        ]
        subprocess.run(command, stdout=sys.stderr, check=True)
        return next(Path(self.build_folder).glob("*.whl"))
