"""npuseal's model of the loader, beside glibc's own under QEMU, and what publishing makes of it."""

import functools
import shutil
import subprocess

import pytest

from binaries import CROSS
from board_libraries import driver_library
from npuseal.images.folder import Folder
from npuseal.publish.linking import Linkage
from npuseal.publish.loading import check_loading, linkage_of

MAIN = "int f(void); int main(void) { return f(); }"
PLAIN = "int f(void) { return 0; }"
USES_LIBC = "int getpid(void); int f(void) { return !getpid(); }"
CALLS_G = "int g(void); int f(void) { return g(); }"
NEVER_CALLS_G = PLAIN + "int g(void); int unused(void) { return g(); }"
RPATH, RUNPATH = "-Wl,--disable-new-dtags,-rpath,", "-Wl,--enable-new-dtags,-rpath,"


@functools.cache
def linked(source, flags="", **libraries):
    inputs = {"a.c": source.encode(), **{f"{name}.so": data for name, data in libraries.items()}}
    return CROSS.build(["-fPIC", *inputs, "-Wl,--allow-shlib-undefined", *flags.split()], inputs, driver="gcc")


def library(source=PLAIN, flags="", **libraries):
    return linked(source, f"-shared {flags}", **libraries)


def program(flags="", libf=None):
    return linked(MAIN, f"-Wl,-z,now {flags}", libf=libf or library())


def versioned():
    return library(flags="-Wl,-soname,libf.so,--default-symver")


def chain(program_flags, library_flags=""):
    """The program needs libf, which needs libg. Only the program says where they are."""
    libg = library("int g(void) { return 0; }")
    return {
        "opt/bin/main": program(program_flags),
        "opt/lib/libf.so": library(CALLS_G, library_flags, libg=libg),
        "opt/lib/libg.so": libg,
    }


def shadowed(flags, first):
    """`first` is on LD_LIBRARY_PATH, and a good library is where the program's own path leads."""
    return {"opt/bin/main": program(f"{flags}/opt/lib"), "opt/lib/libf.so": library(), "opt/env/libf.so": first}


def alone(libf, built_with=None):
    return {"opt/bin/main": program(libf=built_with), "lib64/libf.so": libf}


def changed(offset, value):
    return library()[:offset] + bytes([value]) + library()[offset + 1 :]


# The image's files, and what npuseal says: nothing, if the program runs.
CASES = {
    "lazy function": (lambda: alone(library(NEVER_CALLS_G)), ""),
    "function bound at start": (lambda: alone(library(NEVER_CALLS_G, "-Wl,-z,now")), "nothing defines: g"),
    "missing data": (lambda: alone(library(PLAIN + "extern int d; int *p = &d;")), "nothing defines: d"),
    "inherited RPATH": (lambda: chain(f"{RPATH}$ORIGIN/../lib"), ""),
    "RUNPATH is not inherited": (lambda: chain(f"{RUNPATH}$ORIGIN/../lib"), "libf.so needs libg.so"),
    "RUNPATH stops inheritance": (lambda: chain(f"{RPATH}/opt/lib", f"{RUNPATH}/none"), "libf.so needs libg.so"),
    "no version definitions": (lambda: alone(library(USES_LIBC), versioned()), ""),
    "other versions": (
        lambda: alone(library(flags="-Wl,-soname,other,--default-symver"), versioned()),
        "which libf.so lacks",
    ),
    "LD_LIBRARY_PATH before RUNPATH": (lambda: shadowed(RUNPATH, library(PLAIN.replace("f(", "h("))), "defines: f"),
    "RPATH before LD_LIBRARY_PATH": (lambda: shadowed(RPATH, library(PLAIN.replace("f(", "h("))), ""),
    "invalid file first": (lambda: shadowed(RUNPATH, b"GROUP(libf.so.1)\n"), "/opt/env/libf.so is not a valid ELF"),
    "another CPU first": (lambda: shadowed(RUNPATH, changed(18, 0x3E)), ""),
    "big-endian first": (lambda: shadowed(RUNPATH, library(flags="-mbig-endian -nostdlib")), "big-endian AArch64"),
}


@pytest.fixture
def image(context, tmp_path):
    def make(files):
        root = shutil.copytree(context.simulator_files.root, tmp_path / "root")
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
            (root / name).chmod(0o755)
        return root

    return make


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_glibc(context, image, case):
    files, said = CASES[case]
    root, host = image(files()), context.simulator_files.host
    qemu = [host / "lib/ld-linux-x86-64.so.2", "--library-path", host / "lib", host / "bin/qemu-execve-aarch64"]
    command = [*qemu, "-L", root, "-E", "LD_LIBRARY_PATH=/opt/env", root / "opt/bin/main"]
    ran = subprocess.run(command, capture_output=True, env={}, timeout=30, check=False)
    problems = Linkage(Folder(root), "/opt/bin/main", ["/opt/env"]).problems
    assert (ran.returncode != 0, bool(problems)) == (bool(said), bool(said)), (ran.stderr, problems)
    assert said in "\n".join(problems)


def test_a_function_that_is_bound_only_when_called_is_not_checked(image):
    linkage = Linkage(Folder(image(alone(library(CALLS_G)))), "/opt/bin/main")
    assert linkage.not_checked == ["whether libf.so ever calls these, which nothing defines: g"]


def test_a_library_with_no_table_of_versions_is_not_checked(image):
    """The loader of glibc 2.17 takes it, and that of Debian 12 fails an assertion."""
    linkage = Linkage(Folder(image(alone(library(flags="-nostdlib"), versioned()))), "/opt/bin/main")
    assert linkage.problems == []
    assert "no table of versions" in linkage.not_checked[0]


def test_a_configured_folder_is_reached_only_through_the_cache(image):
    root = image({"opt/bin/main": program(), "vendor/libf.so": library(), "etc/ld.so.conf": b"/vendor"})
    (note,) = Linkage(Folder(root), "/opt/bin/main").not_checked
    assert "/etc/ld.so.cache does not list /vendor/libf.so" in note
    (root / "etc/ld.so.cache").write_bytes(b"libf.so\0/vendor/libf.so\0")
    assert Linkage(Folder(root), "/opt/bin/main").not_checked == []


def loading(root, sealed=("/opt/lib/libf.so", "/opt/lib/libg.so")):
    return check_loading(linkage_of(Folder(root), "/opt/bin/main", sealed), sealed, {}, 0x10020)


def test_the_images_library_must_not_displace_a_sealed_one(image):
    files = chain(f"{RPATH}$ORIGIN/../lib", f"{RUNPATH}/none")
    (problem,) = loading(image(files | {"lib64/libg.so": files["opt/lib/libg.so"]})).problems
    assert "/lib64/libg.so would be loaded in place of the sealed libg.so" in problem


def test_a_bundle_from_before_run_paths_still_loads_and_says_what_it_needs(image):
    found = loading(image(chain("")))
    assert found.problems == ()
    assert "whether LD_LIBRARY_PATH will be set to /opt/lib" in found.not_checked[0]


@pytest.mark.parametrize("has", ["libOpenVX.so", "libOpenVX.so.1"])
def test_a_program_on_plain_openvx_needs_the_driver_by_its_name_and_no_tim_vx(image, has):
    root = image({"opt/bin/main": linked("int main(void) {}", "", libOpenVX=driver_library(0x10020))})
    for path in root.glob("lib64/libOpenVX*"):
        path.unlink()
    (root / "lib64" / has).write_bytes(driver_library(0x10020))
    found = loading(root, ())
    assert found.not_checked == ()
    assert (f'abi.openvx = "{has}"' in "".join(found.problems)) if has.endswith(".1") else not found.problems
