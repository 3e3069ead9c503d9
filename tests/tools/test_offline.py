"""One small tool, moved between homes with the real Conan."""

import hashlib
import io
import json
import sys
import tarfile
import zipfile

import pytest

from npuseal.errors import InputError, RefusedError
from npuseal.tools import Tool, transfer
from projects import Folder
from vendor_packages import entry, gzipped, tar, zipped

TOOL = Tool.QEMU_BUBBLEWRAP
MEMBER = f"{TOOL}-{TOOL.pin[:16]}.tgz"
REFERENCE = f"{TOOL}/1.0#abc"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("saved"))
    report = json.loads(folder.npuseal("tools", "save", "tools.zip", "--only", TOOL, "--json").stdout)
    assert report["sha256"] == hashlib.sha256((folder / "tools.zip").read_bytes()).hexdigest()
    return folder / "tools.zip", report["sha256"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUSEAL_HOME", str(tmp_path / "a home"))
    return tmp_path / "a home"


def stored(files):
    return zipped(files, zipfile.ZIP_STORED)


def with_longer(path, ending):
    """The saved file, with one more line in one of its files, and every CRC right."""
    result = io.BytesIO()
    archive = io.BytesIO(zipfile.Path(path, MEMBER).read_bytes())
    with tarfile.open(fileobj=archive) as old, tarfile.open(fileobj=result, mode="w:gz", compresslevel=0) as new:
        for member in old:
            data = old.extractfile(member).read() if member.isreg() else b""
            data += b"\n" * member.name.endswith(ending)
            member.size = len(data)
            new.addfile(member, io.BytesIO(data))
    return stored({MEMBER: result.getvalue()})


@pytest.mark.slow
def test_a_restored_tool_runs_is_then_left_alone_and_is_not_saved_once_changed(saved, home, tmp_path):
    path, digest = saved
    far = Folder(tmp_path)
    assert "the SHA-256 that you gave" in far.npuseal("tools", "restore", path, "--sha256", digest).stdout
    found = far.run(sys.executable, "-c", f"from npuseal.tools import Tool, require; print(require(Tool('{TOOL}')))")
    program = home / found.stdout.strip() / "bin/bwrap"
    assert (found.stderr, program.is_relative_to(home)) == ("", True)
    assert "bubblewrap" in far.run(program, "--version").stdout
    before = program.stat().st_ctime_ns
    again = far.npuseal("tools", "restore", path).stdout
    assert "here already" in again
    assert "not checked" in again
    assert program.stat().st_ctime_ns == before
    (program.parents[1] / "stray").touch()
    assert "has changed" in far.npuseal("tools", "save", "again.zip", "--only", TOOL, status=1).output
    assert not (far / "again.zip").exists()


@pytest.mark.parametrize(("ending", "message"), [("/bin/bwrap", "Conan's checks"), ("/conanfile.py", "recipe")])
def test_a_changed_file_never_reaches_the_home(saved, home, tmp_path, ending, message):
    (path := tmp_path / "tools.zip").write_bytes(with_longer(saved[0], ending))
    with pytest.raises(RefusedError, match=message):
        transfer.restore(path)
    assert [each.name for each in home.iterdir()] == ["conan.lock"]


@pytest.mark.parametrize(
    ("data", "sha256", "error", "message"),
    [
        (b"", None, InputError, "expected a whole file"),
        (stored({MEMBER: b"tool"})[:-1], None, InputError, "expected a whole file"),
        (stored({MEMBER: b"good"}).replace(b"good", b"evil"), None, InputError, "CRC"),
        (zipped({MEMBER: b"tool"}), None, InputError, "another kind of ZIP"),
        (stored({f"{TOOL}-0123.tgz": b""}), None, RefusedError, "same version of npuseal"),
        (stored({MEMBER: b"tool"}), "0" * 64, RefusedError, "expected SHA-256 0000"),
    ],
    ids=["empty", "cut short", "damaged", "foreign", "another pin", "another digest"],
)
def test_a_bad_or_foreign_file_is_refused(home, tmp_path, data, sha256, error, message):
    (path := tmp_path / "tools.zip").write_bytes(data)
    with pytest.raises(error, match=message):
        transfer.restore(path, sha256)
    assert {each.name for each in home.glob("*")} <= {"conan.lock"}


@pytest.mark.parametrize(
    ("files", "entries", "message"),
    [
        ({"p/../../a": b""}, [], "plain relative names"),
        ({"/a": b""}, [], "plain relative names"),
        ({"a": b""}, [entry("a", tarfile.SYMTYPE, "b")], "once each"),
        ({"p/a": b""}, [entry("p", tarfile.SYMTYPE, "b")], "behind a link"),
        ({}, [entry("a", tarfile.LNKTYPE, "b")], "hard link"),
        ({"large": bytes(2000)}, [], "unpacks to over"),
        ({}, [], "to name only"),
        ({"pkglist.json": json.dumps({f"{TOOL}/1.0": {"revisions": {"abd": {}}}}).encode()}, [], "to name only"),
    ],
)
def test_an_unsound_archive_is_not_given_to_conan(tmp_path, monkeypatch, files, entries, message):
    monkeypatch.setattr(transfer, "MAX_UNPACKED_BYTES", 1000)
    (path := tmp_path / MEMBER).write_bytes(gzipped(tar(files, *entries)))
    with pytest.raises(ValueError, match=message):
        transfer._check_archive(path, REFERENCE)  # noqa: SLF001 - Conan takes a second to give the real reference
