import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from board_libraries import driver_library, tim_vx_library
from bundles import flipped
from graphs import ERF_MASK
from images import image_from
from npuseal.errors import InputError, RefusedError
from npuseal.images import open_image
from npuseal.images.folder import Folder as FolderImage
from npuseal.project import Project
from npuseal.publish.audit import Auditor
from npuseal.publish.commands import publish
from npuseal.publish.install import Publisher, load_trust
from npuseal.publish.linking import Linkage
from npuseal.publish.place import Place
from npuseal.publish.prefix import InstallPrefix
from projects import Folder

FORMATS = ("erofs", "tar", "cpio", "tar.zst", "sparse", "wic")
# tests/images has each format's own commit. Most of what is tested here is the same for all.
MARKS = {"folder": (), "wic": pytest.mark.slow}
KINDS = [
    pytest.param(kind, marks=MARKS.get(kind, pytest.mark.exhaustive))
    for kind in ("folder", "ext4", "squashfs", *FORMATS)
]
PREFIX = "opt/npuseal"
OLD, NEW, OTHER = "old.tar", "dist/erf_mask-sim.tar", "dist/other-sim.tar"


@pytest.fixture(scope="module")
def shop(built, tmp_path_factory):
    """A project with approved bundles: erf_mask at releases 1 and 2, and another graph. Tests must not change it."""
    shop = Folder.create(tmp_path_factory.mktemp("shop"))
    shutil.copy(built.bundle(), shop / OLD)
    shop.write("graphs/other/graph.yaml.j2", ERF_MASK)
    shop.scons("graph=erf_mask,other", "param.bins=9", "-j2")
    shop.npuseal("keygen", "--out", "k")
    shop.npuseal("trust", "add", "k.pub")
    for bundle, release in ((OLD, 1), (NEW, 2), (OTHER, 1)):
        shop.npuseal("approve", bundle, "--key", "k.key", "--release", release)
    shop.npuseal("image", "new", "root")
    return shop


@pytest.fixture
def make_image(shop, tmp_path):
    def make(kind="folder"):
        if kind == "folder":
            return shutil.copytree(shop / "root", tmp_path / "root", copy_function=os.link)
        return image_from(kind, shop / "root", tmp_path / f"root.{kind}", 24)

    return make


def put(shop, image, *bundles, prefix="/opt/npuseal", **options):
    return publish(Project(shop.root), [shop / bundle for bundle in bundles], Place(image, prefix), **options)


def state(shop, image, trust=None):
    """Each graph's history, and what an audit finds."""
    project = Project(shop.root)
    with open_image(image) as tree:
        record = InstallPrefix.at(tree).record()
        problems = Auditor(project, load_trust(project, trust), InstallPrefix.at(tree)).everything(record).problems
    return {name: len(each.history) for name, each in record.graphs.items()}, [each.describe() for each in problems]


def snapshot(image):
    if image.is_file():
        return image.read_bytes(), image.stat().st_ino
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in (image / PREFIX).rglob("*")}


def rollback(shop, image, trust=None):
    project = Project(shop.root)
    with open_image(image) as tree:
        return Publisher(project, load_trust(project, trust), tree).rollback("erf_mask")[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_publish_again_upgrade_and_roll_back(shop, built, make_image, kind):
    image = make_image(kind)
    assert put(shop, image, OLD, OTHER).changed == ["erf_mask", "other"]
    before = snapshot(image)
    assert put(shop, image, OLD).changed == []
    assert snapshot(image) == before
    put(shop, image, NEW)
    assert state(shop, image) == ({"erf_mask": 2, "other": 1}, [])
    with pytest.raises(RefusedError, match=r"at release 2 in the image, and this is 1\n.*--allow-older"):
        put(shop, image, OLD)
    assert rollback(shop, image) == built.digest()
    assert state(shop, image) == ({"erf_mask": 1, "other": 1}, [])
    with pytest.raises(RefusedError, match="no earlier version"):
        rollback(shop, image)
    assert shop.digest() in shop.npuseal("prune", "--image", image).stdout
    assert state(shop, image) == ({"erf_mask": 1, "other": 1}, [])


def forge(image, change):
    """Edit the image's record, which nobody signed."""
    record = json.loads((path := image / PREFIX / "image.json").read_text())
    change(record)
    path.unlink()
    path.write_text(json.dumps(record))


def test_an_edited_record_lets_no_older_release_in(shop, make_image):
    put(shop, image := make_image(), NEW, OTHER)
    forge(image, lambda record: record["graphs"].pop("erf_mask"))
    with pytest.raises(RefusedError, match="at release 2 in the image, and this is 1"):
        put(shop, image, OLD)


def test_a_rollback_follows_the_signed_releases_and_an_audit_says_what_is_unsigned(shop, make_image):
    put(shop, image := make_image(), OLD)
    put(shop, image, NEW)
    forge(image, lambda record: record["graphs"]["erf_mask"]["history"].reverse())
    with pytest.raises(RefusedError, match="current was changed by hand"):
        rollback(shop, image)
    forge(image, lambda record: record["graphs"]["erf_mask"]["history"].reverse())
    put(shop, image, OLD, allow_older=True)
    assert "who chose release 1 over release 2" in shop.npuseal("audit", image).stdout
    with pytest.raises(RefusedError, match="goes back to release 2 of erf_mask, which is newer than release 1"):
        rollback(shop, image)
    assert shop.digest() in shop.npuseal("rollback", "erf_mask", "--image", image, "--as-recorded").stdout


def test_an_edited_target_is_seen_in_the_signed_approvals(shop, make_image):
    put(shop, image := make_image(), OTHER)
    forge(image, lambda record: record.update(target="a311d"))
    with pytest.raises(RefusedError, match="recorded as a311d, and its other was approved for sim"):
        put(shop, image, NEW)


def test_what_ships_is_read_only_and_cannot_compile(shop, built, make_image):
    image = make_image()
    put(shop, image, NEW)
    put(shop, image, OLD, allow_older=True)
    current = image / PREFIX / "erf_mask/current"
    assert str(current.readlink()) == built.digest()
    modes = {
        str(path.relative_to(current)): path.stat().st_mode & 0o777 for path in current.rglob("*") if path.is_file()
    }
    assert {"bin/run": 0o555, "graph.nb": 0o444, "approval.json": 0o444}.items() <= modes.items()
    assert not any(mode & 0o222 for mode in modes.values())
    assert not {"bin/compile", "constants.bin"} & modes.keys()


@pytest.mark.slow
def test_a_new_squashfs_has_the_same_bytes_every_time(shop, tmp_path):
    for name in "ab":
        facts = put(shop, tmp_path / name, OLD, base=shop / "root", verity=True).facts
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert facts
    assert state(shop, tmp_path / "a") == ({"erf_mask": 1}, [])
    with pytest.raises(InputError, match="not to exist yet"):
        put(shop, tmp_path / "a", OLD, base=shop / "root")


def test_refusals_leave_the_image_alone_and_take_the_good_bundles_with_them(shop, make_image, tmp_path):
    image, own = make_image(), Folder(tmp_path)
    before = snapshot(image)

    def refused(message, *bundles, **options):
        with pytest.raises((RefusedError, InputError), match=message):
            put(shop, image, OTHER, *bundles, **options)
        assert snapshot(image) == before

    copy = shutil.copy(shop / OLD, tmp_path)
    refused("is not approved", copy)
    shutil.copy(shop / f"{NEW}.approval.json", f"{copy}.approval.json")
    refused("approval", copy)
    refused("changed after it was sealed", own.write("altered.tar", flipped((shop / OLD).read_bytes(), 9000)))
    refused("two of these bundles are for one graph", OLD, NEW)
    refused("no key is trusted", trust_file=tmp_path / "none.json")
    own.npuseal("keygen", "--out", "stranger")
    own.npuseal("trust", "add", "stranger.pub", "--trust", "strange.json")
    refused("trusted", trust_file=tmp_path / "strange.json")
    own.npuseal("revoke", shop / OLD, "--trust", shutil.copy(shop / "policy/trust.json", tmp_path))
    refused("revoked", OLD, trust_file=tmp_path / "trust.json")


def test_a_bundle_for_another_target_is_refused_under_any_prefix(shop, make_image):
    image = make_image()
    (record := image / PREFIX / "image.json").unlink()
    record.write_text('{"format":1,"graphs":{},"target":"board"}')
    for prefix in ("/opt/npuseal", "/usr/share/npu"):
        with pytest.raises(RefusedError, match="is for sim, and the image is for board"):
            put(shop, image, OLD, prefix=prefix)
    with pytest.raises(RefusedError, match="recorded as board, not sim"):
        put(shop, image, OLD, target="sim")


def test_the_first_publish_records_the_target_and_leaves_other_files_alone(shop, make_image):
    image = make_image()
    shutil.rmtree(image / "opt")
    with pytest.raises(RefusedError, match="holds files that npuseal did not publish"):
        put(shop, image, OLD, prefix="/lib64")
    put(shop, image, OLD)
    assert json.loads((image / PREFIX / "image.json").read_text())["target"] == "sim"


def test_absolute_links_stay_inside_the_image(shop, make_image, tmp_path):
    image, outside = make_image(), tmp_path / "outside"
    (outside / "lib").mkdir(parents=True)
    shutil.rmtree(image / "opt")
    (image / "opt").symlink_to(outside)
    (image / "lib64/libtim-vx.so").rename(outside / "lib/libtim-vx.so")
    (image / "lib64/libtim-vx.so").symlink_to(outside / "lib/libtim-vx.so")
    with pytest.raises(RefusedError, match=r"run needs libtim-vx.so, which is missing"):
        put(shop, image, OLD)
    shutil.copytree(outside, image / outside.relative_to("/"))
    put(shop, image, OLD)
    assert (image / outside.relative_to("/") / "npuseal/erf_mask/current").is_symlink()
    assert [path.name for path in outside.iterdir()] == ["lib"]


def link_problems(image):
    return Linkage(FolderImage(image), "/run").problems


def replace(image, name, content):
    (image / name).unlink(missing_ok=True)  # it is a hard link into the shop
    if content is not None:
        (image / name).parent.mkdir(parents=True, exist_ok=True)
        (image / name).write_bytes(content)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("lib/ld-linux-aarch64.so.1", lambda data: None, "the loader /lib/ld-linux-aarch64.so.1 is missing"),
        ("lib64/libm.so.6", lambda data: None, "libstdc++.so.6 needs libm.so.6, which is missing"),
        ("lib64/libtim-vx.so", lambda data: data[:18] + b"\x3e" + data[19:], "/lib64/libtim-vx.so is for x86-64"),
        ("lib64/libtim-vx.so", lambda data: data[:900], "is not a valid ELF file"),
        (
            "lib64/libtim-vx.so",
            lambda data: data.replace(b"3NBGC1", b"3NBHC1"),
            "nothing defines: _ZN3tim2vx3ops3NBGC1",
        ),
        ("lib64/libc.so.6", lambda data: data.replace(b"\0stderr\0", b"\0stdere\0"), ".6 needs symbols"),
        ("lib64/libc.so.6", lambda data: data.replace(b"GLIBC_2.17\0", b"GLIBC_2.16\0"), "GLIBC_2.17, which libc.so.6"),
    ],
)
def test_what_the_loader_would_miss_is_named(built, make_image, name, change, message):
    image = make_image()
    shutil.copy(built / "build/sim/erf_mask/bin/run", image)
    assert link_problems(image) == []
    replace(image, name, change((image / name).read_bytes()))
    assert message in "\n".join(link_problems(image))


def test_libraries_are_found_through_the_images_loader_configuration(built, make_image):
    image = make_image()
    shutil.copy(built / "build/sim/erf_mask/bin/run", image)
    (image / "vendor").mkdir()
    (image / "lib64/libtim-vx.so").rename(image / "vendor/libtim-vx.so")
    assert link_problems(image) == ["run needs libtim-vx.so, which is missing"]
    replace(image, "etc/ld.so.conf", b"include ld.so.conf.d/*.conf\n")
    replace(image, "etc/ld.so.conf.d/npu.conf", b"/vendor # the NPU\r\ninclude /etc/ld.so.conf")
    assert link_problems(image) == []


def test_every_problem_with_a_boards_libraries_is_reported_at_once(shop, make_image):
    replace(image := make_image(), "lib64/libtim-vx.so", tim_vx_library(is_new=False))
    replace(image, "lib64/libOpenVX.so", driver_library(0x1000F))
    replace(image, "lib64/libm.so.6", None)
    said = shop.npuseal("publish", OLD, OTHER, "--image", image, status=1).stderr
    assert "erf_mask, other would not work in this image" in said
    for problem in (
        "needs libm.so.6",
        "vtables of TIM-VX 1.1.5",
        "up to 0x0001000f, and this NBG is 0x00010020",
    ):
        assert said.count(problem) == 2, said
    assert not (image / PREFIX / "erf_mask").exists()


def test_the_driver_is_judged_though_the_tim_vx_that_leads_to_it_is_missing(shop, make_image):
    put(shop, image := make_image(), OLD)
    replace(image, "lib64/libtim-vx.so", None)
    replace(image, "lib64/libOpenVX.so.1", driver_library(0x1001E))
    assert "up to 0x0001001e" in "".join(state(shop, image)[1])


@pytest.mark.slow
def test_an_audit_names_all_that_it_could_not_check(shop, make_image):
    replace(image := make_image(), "lib64/libtim-vx.so", tim_vx_library())
    replace(image, "lib64/libOpenVX.so", driver_library(0x10020))
    (unjudged,) = put(shop, image, OLD).found.not_checked
    assert "what the image's own driver makes of the NBG" in unjudged.detail

    replace(image, "lib64/libOpenVX.so", driver_library(0x10020, condition="header[1] > header[3]"))
    for command in (["audit", image], ["publish", OLD, "--image", image]):
        text, report = shop.npuseal(*command).stdout, json.loads(shop.npuseal(*command, "--json").stdout)
        note, _ = report["not_checked"]
        assert "whether the driver loads NBG version 0x00010020" in note["detail"]
        assert f"not checked: erf_mask: {note['detail']}" in text
        assert "loaded:" not in text


def test_a_target_that_stops_every_check_is_reported_once(shop, make_image, project):
    put(shop, image := make_image(), OLD)
    project.write("toolchains/targets/sim.toml", "format = 0")
    said = project.npuseal("audit", image, "--trust", shop / "policy/trust.json", "--json", status=1).stdout
    assert [problem["kind"] for problem in json.loads(said)["problems"]] == ["refused"]


def rewrite(path, change):
    data, mode = change(path.read_bytes()), path.stat().st_mode
    path.unlink()
    path.write_bytes(data)
    path.chmod(mode)


@pytest.mark.parametrize(
    ("damage", "found"),
    [
        (lambda at: rewrite(at / "graph.nb", lambda data: flipped(data, 5000)), "changed: .*/graph.nb"),
        (lambda at: (at / "bin/run").chmod(0o755), "changed: .*/bin/run: expected a file of mode 0555"),
        (lambda at: (at / "graph.json").unlink(), "missing: .*/graph.json"),
        (lambda at: (at / "manifest.json").unlink(), "missing: .*/manifest.json"),
        (lambda at: (at / "bin/compile").touch(), "extra: .*/bin/compile"),
        (lambda at: (at.parent / "notes").touch(), "extra: /opt/npuseal/erf_mask/notes"),
        (lambda at: at.unlink(), "missing: .*/current"),
        (lambda at: (at.unlink(), at.symlink_to("/tmp")), "changed: .*/current"),
        (
            lambda at: rewrite(at / "manifest.json", lambda d: d.replace(b"interface", b"sdk")),
            "untrusted: .*not the one",
        ),
        (lambda at: rewrite(at / "approval.json", lambda data: b"{}"), "untrusted: "),
        (lambda at: (at.parents[3] / "lib64/libtim-vx.so").unlink(), "unloadable: .*libtim-vx.so"),
    ],
)
def test_an_audit_reports(shop, make_image, damage, found):
    put(shop, image := make_image(), OLD)
    damage(image / PREFIX / "erf_mask/current")
    assert any(re.match(found, problem) for problem in state(shop, image)[1]), state(shop, image)


def test_an_audit_names_a_missing_library_once(shop, make_image):
    put(shop, image := make_image(), OLD)
    (image / "lib64/libc.so.6").unlink()
    (problem,) = state(shop, image)[1]
    assert "needs libc.so.6, which is missing" in problem


def test_a_revoked_version_fails_an_audit_while_current_and_cannot_be_rolled_back_to(shop, make_image, tmp_path):
    put(shop, image := make_image(), OLD)
    shop.npuseal("revoke", OLD, "--trust", trust := Path(shutil.copy(shop / "policy/trust.json", tmp_path)))
    report = json.loads(shop.npuseal("audit", image, "--trust", trust, "--json", status=1).stdout)
    assert [problem["kind"] for problem in report["problems"]] == ["revoked"]
    put(shop, image, NEW, trust_file=trust)
    assert state(shop, image, trust)[1] == []
    with pytest.raises(RefusedError, match="revoked"):
        rollback(shop, image, trust)


def test_an_audit_of_nothing_fails_and_a_changed_runner_is_not_run(shop, make_image):
    image = make_image()
    assert "nothing is published" in shop.npuseal("audit", image, status=1).stderr
    shop.scons("publish", "graph=erf_mask,other", "param.bins=9", f"image={image}")
    rewrite(image / PREFIX / "other/current/bin/run", lambda data: data + b"\0")
    assert "changed: " in shop.npuseal("run", "--image", image, "other", "qualify", status=1).stderr
    (image / "lib64/libtim-vx.so").unlink()
    assert "libtim-vx.so" in shop.npuseal("run", "--image", image, "erf_mask", "qualify", status=1).stderr


# Runs `publish` once for each of its writing steps, in a fork that is killed at that step, and prints each outcome.
KILL_AT_EACH_STEP = """
import itertools, subprocess
from pathlib import Path
from npuseal.publish.audit import Findings
from npuseal.publish.install import load_approved
from test_publish import *

shop, image = Folder(Path(sys.argv[1])), Path(sys.argv[2])
pristine = image.with_name("pristine")
subprocess.run(["cp", "-al", image, pristine], check=True)
project = Project(shop.root)
approved = [load_approved(project, shop / each, load_trust(project, None)) for each in (NEW, OTHER)]
Auditor.version = lambda *_, **__: Findings()  # reads only, and takes most of the time
WRITES = {"os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "os.chmod", "subprocess.Popen", "ctypes.dlsym"}

def attempt():
    with open_image(image) as tree:
        Publisher(project, load_trust(project, None), tree).publish(approved)

def seen():
    with open_image(image) as tree:
        paths = tree.walk("/opt/npuseal")
        return hash(tuple((path, entry, entry.kind == "file" and tree.read(path)) for path, entry in paths))

old, outcomes = seen(), []
for step in itertools.count(0, int(sys.argv[3])):
    if (child := os.fork()) == 0:
        steps = itertools.count()
        sys.addaudithook(lambda event, _: event in WRITES and next(steps) == step and os.kill(os.getpid(), 9))
        attempt()
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    outcomes.append(seen())
    if status == 0:
        break
    assert status == 9
    attempt()
    new = seen()
    assert outcomes[-1] in (old, new) and new != old, step
    subprocess.run(["rm", "-r", image], check=True)
    subprocess.run(["cp", "-al", pristine, image], check=True)
print(json.dumps([each == old for each in outcomes]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "stride"),
    [
        ("folder", 1),
        ("ext4", 11),
        *(pytest.param(kind, 23, marks=MARKS.get(kind, pytest.mark.exhaustive)) for kind in ("squashfs", *FORMATS)),
    ],
)
def test_a_kill_at_any_step_leaves_the_old_state_or_the_new(shop, make_image, kind, stride):
    put(shop, image := make_image(kind), OLD)
    path = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]), "TMPDIR": str(image.parent)}
    was_old = json.loads(shop.run(sys.executable, "-c", KILL_AT_EACH_STEP, shop.root, image, stride, env=path).stdout)
    assert (was_old[0], was_old[-1]) == (True, False)
    assert state(shop, image) == ({"erf_mask": 2, "other": 1}, [])


KILLED_AFTER_THE_EXCHANGE = """
import os, sys
from npuseal.cli import main
from npuseal.images import folder
exchange = folder._exchange
folder._exchange = lambda *paths: (exchange(*paths), os.kill(os.getpid(), 9))
main()
"""


@pytest.mark.slow
def test_what_a_killed_prune_leaves_is_seen_and_cleared(shop, make_image):
    put(shop, image := make_image(), OLD)
    put(shop, image, NEW)
    shop.run(sys.executable, "-c", KILLED_AFTER_THE_EXCHANGE, "prune", "--image", image, status=-9)
    assert len(list(image.rglob("graph.nb"))) == 3
    assert "extra: /opt/.npuseal.npuseal-tmp" in shop.npuseal("audit", image, status=1).stdout
    shop.npuseal("prune", "--image", image)
    assert (len(list(image.rglob("graph.nb"))), state(shop, image)) == (1, ({"erf_mask": 1}, []))


def test_a_publish_that_is_told_to_end_leaves_no_copy_of_the_partition(shop, make_image, tmp_path):
    before = (image := make_image("wic")).read_bytes()
    script = (
        "import os; from npuseal.cli import main; from npuseal.images.disk import Partition\n"
        "Partition.wrap = lambda *_: os.kill(os.getpid(), 15); main()"
    )
    (scratch := tmp_path / "scratch").mkdir()
    shop.run(sys.executable, "-c", script, "publish", OLD, "--image", image, env={"TMPDIR": str(scratch)}, status=143)
    assert (list(scratch.iterdir()), list(tmp_path.glob(".*")), image.read_bytes()) == ([], [], before)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_full_disk_leaves_the_old_state_and_the_next_run_succeeds(shop, make_image, tmp_path, kind):
    put(shop, image := make_image(kind), OLD)
    (tmp_path / "disk").mkdir()
    script = """mount -t tmpfs -o size=200m none "$1" && cp -a "$2" "$1/image" && shift 2
        head -c 1G /dev/zero > "$DISK/filler"; truncate -s -100K "$DISK/filler"
        "$@" publish dist/erf_mask-sim.tar --image "$DISK/image" && exit 9
        "$@" audit "$DISK/image" && rm "$DISK/filler" && "$@" publish dist/erf_mask-sim.tar --image "$DISK/image" """
    command = ["unshare", "-Urm", "sh", "-c", script, "sh", tmp_path / "disk", image, sys.executable, "-m", "npuseal"]
    printed = shop.run(*command, env={"DISK": str(tmp_path / "disk")}).stdout
    assert "(1 published)" in printed
    assert "Published into" in printed


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_several_publishers_at_once(shop, make_image, kind):
    image, bundles = make_image(kind), [NEW, OTHER] * (4 if kind == "folder" else 2)
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda bundle: shop.npuseal("publish", bundle, "--image", image), bundles)
    assert sum("Published into" in result.stdout for result in results) == 2
    assert state(shop, image) == ({"erf_mask": 1, "other": 1}, [])
