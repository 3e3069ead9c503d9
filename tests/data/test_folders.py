"""Pictures, sound and labels, as users save them."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from npuseal.data.arrays import parse_npz
from npuseal.data.folders import load_preprocess, open_data
from npuseal.data.pictures import PictureInput
from npuseal.data.samples import Input
from npuseal.errors import InputError
from npuseal.preprocess import Preprocess

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
PLAIN = Preprocess()


def read(folder, shape=(1, 6, 8, 3), preprocess=PLAIN, classes=0, state=()):
    inputs = {name: Input(shape, "float32") for name in ("x", *state)}
    return open_data(folder, preprocess).samples(inputs, state, classes)


def filled(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS).save(folder / name)
    return folder


def test_a_picture_is_the_same_however_it_was_saved(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(PIXELS).convert("RGBA").save(tmp_path / "alpha.PNG")
    Image.fromarray(PIXELS).quantize(256).save(tmp_path / "palette.png")
    (tmp_path / "._alpha.PNG").write_bytes(b"a Mac's own")
    (tmp_path / "README.md").write_text("no picture")
    assert [np.array_equal(each["x"][0], PIXELS) for each in read(tmp_path)] == [True] * 3


def test_grey_of_8_or_16_bits_fills_every_channel(tmp_path):
    Image.fromarray(PIXELS[..., 0]).save(tmp_path / "8.png")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "16.png")
    assert [np.abs(each["x"][0] - PIXELS[..., :1]).max() <= 1 for each in read(tmp_path)] == [True] * 2
    assert read(tmp_path, (1, 1, 8, 8), load_preprocess("letterbox"))[1]["x"][0, 0, 0, 0] == 114 / 255


def test_each_preset_gives_what_its_users_compute_by_hand(tmp_path):
    filled(tmp_path, "a.png")
    assert np.allclose(read(tmp_path, preprocess=load_preprocess("Signed"))[0]["x"], PIXELS / 127.5 - 1)
    assert np.allclose(read(tmp_path, (1, 3, 6, 8), load_preprocess("unit"))[0]["x"], PIXELS.transpose(2, 0, 1) / 255)
    boxed = np.pad(PIXELS, [(2, 2), (0, 0), (0, 0)], constant_values=114) / 255
    assert np.allclose(read(tmp_path, (1, 10, 8, 3), load_preprocess("letterbox"))[0]["x"], boxed)
    large = np.random.default_rng(1).integers(0, 256, (32, 48, 3), np.uint8)
    Image.fromarray(large).save(tmp_path / "a.png")
    cropped = (large[2:30, 10:38] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert np.allclose(read(tmp_path, (1, 28, 28, 3), load_preprocess("imagenet"))[0]["x"], cropped)


@given(st.sampled_from([(1, 3, 6, 8), (1, 6, 8, 3), (3, 6, 8)]), st.sampled_from(["rgb", "bgr"]), st.floats(1, 255))
def test_pixels_come_back_from_an_input(shape, channels, std):
    picture = PictureInput(shape, Preprocess(channels=channels, mean=(1, 2, 3), std=(std,)))
    assert np.allclose(picture.to_pixels(picture.from_pixels(PIXELS)), PIXELS)


def test_a_toml_file_may_start_from_a_preset(tmp_path):
    (path := tmp_path / "p.toml").write_bytes(b'\xef\xbb\xbfpreset = "unit"\r\nchannels = "bgr"\r\nmean = 1e1\r\n')
    assert np.allclose(
        read(filled(tmp_path, "a.png"), preprocess=load_preprocess(path))[0]["x"], (PIXELS[..., ::-1] - 10.0) / 255
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("std = [0.229, 0.224, 0.225]", "for 0 to 255"),
        ("std = 0", "greater than 0"),
        ("size = 3", "size: unknown field"),
        ('preset = "imagnet"', "Did you mean imagenet"),
    ],
)
def test_a_wrong_toml_file_is_explained(tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_preprocess(tmp_path / "p.toml")


@pytest.mark.parametrize("content", [b"", b"<html>", "cut"])
def test_an_unreadable_picture_is_named(tmp_path, content):
    whole = (filled(tmp_path, "a.png", "b.jpg") / "b.jpg").read_bytes()
    (tmp_path / "b.jpg").write_bytes(whole[:-40] if content == "cut" else content)
    found = "one that is damaged or cut short" if content == "cut" else "another kind"
    with pytest.raises(InputError, match=rf"b\.jpg: expected a JPEG, PNG, BMP or WebP picture, found {found}"):
        list(read(tmp_path))


def test_a_folder_that_cannot_feed_the_model_says_why(tmp_path):
    with pytest.raises(InputError, match="found neither"):
        read(tmp_path)
    with pytest.raises(InputError, match="nothing says how a picture becomes"):
        read(filled(tmp_path, "a.png"), preprocess=None)
    with pytest.raises(InputError, match="one picture of 1 or 3 channels"):
        read(tmp_path, (1, 40))
    with pytest.raises(InputError, match="a number for each channel"):
        read(tmp_path, (1, 6, 8, 1), load_preprocess("imagenet"))


@pytest.mark.parametrize(
    ("names", "listing", "labels"),
    [
        (["cat/a.png", "dog/a.png", "emu/deep/a.png"], None, [0, 1, 2]),
        (["10/a.png", "2/a.png"], None, [10, 2]),
        (["dog/a.png", "cat/a.png"], "\ufeffemu\r\ndog\r\ncat\r\n", [2, 1]),
        (["a b.png", "c/d.png"], 'file,class\n"a b.png",2\nc\\d.png 0\n', [2, 0]),
        (["images/a.png"], None, None),
        (["a.png"], None, None),
    ],
)
def test_subfolders_or_a_list_give_the_labels(tmp_path, names, listing, labels):
    if listing:
        (tmp_path / "Labels.txt").write_bytes(listing.encode())
    found = read(filled(tmp_path, *names), classes=3).labels
    assert (found if found is None else found.tolist()) == labels


@pytest.mark.parametrize(
    ("names", "listing", "message"),
    [
        (["cat/a.png", "dog/a.png"], "", "a subfolder for each of 3 classes, found 2"),
        (["cat/a.png", "b.png"], "", "found b.png outside"),
        (["cat/a.png"], "dog", "none for 'cat'"),
        (["a.png", "b.png"], "a.png 1", "none for b.png"),
    ],
)
def test_labels_are_never_guessed(tmp_path, names, listing, message):
    (tmp_path / "labels.csv").write_text(listing)
    with pytest.raises(InputError, match=message) as raised:
        read(filled(tmp_path, *names), classes=3)
    assert "Add labels.txt" not in raised.value.hint


def test_sound_is_a_sample_for_each_file_or_a_stream_of_frames(tmp_path):
    wave = np.arange(10) / 16
    soundfile.write(tmp_path / "a.WAV", np.stack([wave, wave], 1), 16_000, "PCM_24")
    soundfile.write(tmp_path / "b.wav", wave[:3], 16_000, "FLOAT")
    assert [each["x"].tolist() for each in read(tmp_path, (1, 4))] == [[[*wave[:4]]], [[*wave[:3], 0]]]
    assert np.hstack([each["x"][0] for each in read(tmp_path, (1, 4), state=["h"])]).tolist() == [
        *wave,
        0,
        0,
        *wave[:3],
        0,
    ]
    with pytest.raises(InputError, match=r"a\.WAV: expected 8,000 Hz, found 16,000"):
        read(tmp_path, (1, 4), Preprocess(sample_rate=8000))
    with pytest.raises(InputError, match="an input for a waveform"):
        read(tmp_path, (1, 49, 10))
    (tmp_path / "c.wav").write_text("RIFF")
    with pytest.raises(InputError, match=r"c\.wav: expected a WAV file"):
        read(tmp_path, (1, 4))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_an_npz_that_understates_its_size_is_not_unpacked(method):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        archive.writestr("x.npy", bytes(size := 40_000_000))
    data = stream.getvalue().replace(size.to_bytes(4, "little"), (100).to_bytes(4, "little"))
    tracemalloc.start()
    with pytest.raises(InputError, match=r"expected a \.npz file"):
        parse_npz(data, "a.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size // 10
