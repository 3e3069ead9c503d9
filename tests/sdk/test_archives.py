"""Reading a package: every format, every refusal, and the limits."""

import bz2
import contextlib
import io
import lzma
import tarfile
import tracemalloc
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npuseal.errors import InputError, RefusedError
from npuseal.schema import sha256
from npuseal.sdk import members, names
from npuseal.sdk.inspection import quietly
from npuseal.sdk.stream import CHUNK, Stream, decompress
from npuseal.sdk.walk import walk
from vendor_packages import entry, gzipped, image_config, oci_files, saved_files, tar, zipped

PACKERS = {"gzip": gzipped, "bzip2": bz2.compress, "xz": lambda data: lzma.compress(data, preset=0)}
LAYER = tar({"./etc/name": b"layer"}, entry("./", tarfile.DIRTYPE), entry("./bin", tarfile.SYMTYPE, "/usr/bin"))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("archives") / "package"

    def read(data):
        path.write_bytes(data)
        found = {}
        checksum, walked = walk(path, lambda name, stream: found.update({name: stream.finish().sha256}), quietly)
        assert (checksum.size, checksum.sha256) == (len(data), sha256(data))
        return found, walked

    return read


@pytest.mark.parametrize("kind", PACKERS)
def test_a_zip_in_a_zip_in_an_image_is_read_and_hashed_at_every_level(read, kind):
    inner = zipped({"deep": b"treasure"})
    layer = tar({"opt/outer.zip": zipped({"inner.zip": inner})})
    found, walked = read(tar(oci_files(LAYER, layer, pack=PACKERS[kind])))
    blob = f"blobs/sha256/{sha256(PACKERS[kind](layer))}"
    assert found[f"{blob}//opt/outer.zip//inner.zip//deep"] == sha256(b"treasure")
    assert walked.archives[f"{blob}//opt/outer.zip//inner.zip"].sha256 == sha256(inner)
    assert (walked.archives[""].format, walked.archives[blob].format) == ("oci", f"tar+{kind}")


def test_a_saved_image_may_repeat_a_layer_as_a_link(read):
    files = saved_files(LAYER, LAYER)
    del files["1/layer.tar"]
    found, walked = read(tar(files, entry("1/layer.tar", tarfile.SYMTYPE, "../0/layer.tar")))
    assert (walked.archives[""].format, found["0/layer.tar//etc/name"]) == ("docker-save", sha256(b"layer"))


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *[("/etc/x", "absolute"), ("a/../b", "`..`"), ("../b", "`..`"), ("a/./b", "`.`"), ("a//b", "repeated")],
        *[("C:x", "drive letter"), ("a\\b", "backslash"), ("é\0b", "NUL")],
    ],
)
def test_unsafe_names_are_refused_at_any_depth(read, pack, name, fault):
    with pytest.raises(RefusedError, match=f"inner: the name .*{fault}"):
        read(zipped({"inner": pack({name: b"x"})}))


def link(name, target):
    return entry(name, tarfile.SYMTYPE, target)


def encrypted():
    data = bytearray(zipped({"a": b"x"}))
    data[data.index(b"PK\1\2") + 8] |= 1
    return bytes(data)


def overlapping():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("a", bytes(1000))
        archive.filelist.append(twin := zipfile.ZipInfo("b"))
        twin.header_offset, twin.CRC, twin.compress_size, twin.file_size = 0, 0, 1000, 1000
    return stream.getvalue()


def changed(files, ending, change):
    return tar({name: change(data) if name.endswith(ending) else data for name, data in files.items()})


def nested(depth):
    return tar({"a": nested(depth - 1)}) if depth else b"x"


OCI, BLOB = oci_files(LAYER), sha256(gzipped(LAYER))
UNSOUND = [
    ("appears twice", tar({"a": b"1", "./a": b"2"})),
    ("appears twice", zipped({"a": b"1", "b": b"2"}).replace(b"b", b"a")),
    ("not UTF-8", tar({"\udcff": b""}, dialect=tarfile.GNU_FORMAT)),
    ("names are over the limit", tar({"a" * 5000: b""})),
    ("encrypted", encrypted()),
    ("symbolic link", zipped({"a": b"/etc"}, mode=0o120777)),
    ("members overlap", overlapping()),
    ("Bad CRC", zipped({"a": b"content"}, zipfile.ZIP_STORED).replace(b"content", b"contenT")),
    ("ZIP is malformed", zipped({"a": b"x"})[:-10]),
    ("a device", tar({}, entry("null", tarfile.CHRTYPE))),
    ("a pipe", tar({}, entry("pipe", tarfile.FIFOTYPE))),
    ("leads out", tar({}, link("a/b", "../../c"))),
    ("leads out", tar({}, link("a", "."), link("b", "a/.."))),
    ("leads out", tar({}, link("d/a", ".."), entry("b", tarfile.LNKTYPE, "d/a"))),
    ("leads out", tar(oci_files(tar({}, link("a", "/../b"))))),
    ("`..` part", tar({}, entry("a", tarfile.LNKTYPE, "../b"))),
    ("through the link", tar({"a/passwd": b"x"}, link("a", "b"))),
    ("no image's layer", LAYER),
    ("no image's layer", tar(OCI | {"extra.tar": LAYER})),
    ("cut short", tar({"a": b"x" * 2000})[:1500]),
    ("cut short", gzipped(tar({"a": b"x"}))[:-4]),
    ("cannot be read", gzipped(tar({"a": b"x"})) + b"hidden"),
    ("follows the end", tar({"a": b"x"}) + tar({"hidden": b"x"})),
    ("header is malformed", tar({"a": b"x", "second": b"y"}).replace(b"second", b"Second")),
    ("expected a size", tar({"a" * (2 << 20): b""})),
    ("another digest", changed(OCI, BLOB, lambda data: data + b"\0")),
    ("lacks", tar({name: data for name, data in OCI.items() if not name.endswith(BLOB)})),
    (r"expected \S+ bytes", changed(OCI, "index.json", lambda data: data.replace(b'"size": ', b'"size": 1'))),
    ("the layer blobs", tar(oci_files(LAYER, config=image_config([b"other"])))),
    ("lists 0 layers", tar(oci_files(LAYER, config=image_config([])))),
    ("the layer 0/", changed(saved_files(LAYER), "layer.tar", lambda _: tar({"a": b""}))),
    ("none of the images", changed(OCI, "index.json", lambda _: b"{}")),
    ("key 'manifests' appears twice", changed(OCI, "index.json", lambda data: b'{"manifests": [], ' + data[1:])),
    ("key 'Layers' appears", changed(saved_files(LAYER), "manifest.json", lambda data: b'[{"Layers":[],' + data[2:])),
    ("nested over 12", nested(13)),
]


@pytest.mark.parametrize(("problem", "data"), UNSOUND, ids=[problem for problem, _ in UNSOUND])
def test_an_unsound_archive_is_refused(read, problem, data):
    with pytest.raises(RefusedError, match=problem):
        read(data)


def test_bombs_are_refused_early_and_in_little_memory(read):
    mebibyte = bz2.compress(b"\1" * (1 << 20))
    tracemalloc.start()
    try:
        with pytest.raises(RefusedError, match="over 200 times its size"):
            read(tar({"bomb": mebibyte * 100_000}))
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    harmless_alone = gzipped(bytes(32 << 20))
    with pytest.raises(RefusedError, match="bytes have unpacked to"):
        read(gzipped(tar({str(number): harmless_alone for number in range(100)})))


@pytest.mark.parametrize(
    ("module", "limit", "problem"), [(names, "MAX_MEMBERS", "members"), (members, "MAX_ZIP_DIRECTORY", "directory")]
)
def test_long_lists_of_members_are_refused(read, monkeypatch, module, limit, problem):
    monkeypatch.setattr(module, limit, 100)
    with pytest.raises(RefusedError, match=problem):
        read(zipped({str(number): b"" for number in range(101)}))


def test_formats_that_cannot_be_read_are_named(read):
    image = oci_files(LAYER, pack=lambda data: b"\x28\xb5\x2f\xfd" + data)
    assert list(read(tar(image))[1].unread.values()) == ["zstd"]
    assert list(read(tar(saved_files(b"?" * 20_000)))[1].unread.values()) == ["an unknown format"]
    assert read(zipped({"a": b"x"}, zipfile.ZIP_LZMA))[1].unread == {"a": "ZIP method 14"}


@pytest.mark.parametrize("data", [b"", b"text", gzipped(b"text")])
def test_what_is_no_archive_is_wrong_input(read, data):
    with pytest.raises(InputError, match="expected a ZIP"):
        read(data)


@given(
    st.dictionaries(st.text("abé ", min_size=1, max_size=150), st.binary(max_size=600), min_size=1, max_size=3),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
)
def test_what_tarfile_writes_is_read_back(read, files, dialect):
    files = {name: b"data" + data for name, data in files.items()}
    assert read(tar(files, dialect=dialect))[0] == {name: sha256(data) for name, data in files.items()}


@pytest.mark.parametrize("kind", PACKERS)
@pytest.mark.parametrize("step", [1, 7, CHUNK])
def test_joined_streams_decompress_however_they_are_cut(kind, step):
    parts = [bytes(2 * CHUNK), b"", b"tail"]
    packed = b"\0\0\0\0".join(map(PACKERS[kind], parts))
    stream = Stream(packed[start : start + step] for start in range(0, len(packed), step))
    assert b"".join(decompress(kind, stream, "")) == b"".join(parts)


SAMPLES = [zipped({"a.tar": tar({"é": b"x"}), "b": b"y"}), tar(OCI).rstrip(b"\0") + bytes(2048), tar({"é" * 80: b""})]


@pytest.mark.parametrize("sample", SAMPLES, ids=["zip", "oci", "pax"])
@given(st.lists(st.tuples(st.integers(0, 8191), st.integers(0, 255)), min_size=1, max_size=6))
def test_damage_is_refused_or_harmless(read, sample, edits):
    data = bytearray(sample)
    for place, value in edits:
        data[place % len(data)] = value
    with contextlib.suppress(RefusedError, InputError):
        read(bytes(data))
