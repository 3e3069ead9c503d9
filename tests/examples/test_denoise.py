"""examples/denoise, on made-up signals. Its quality on speech is measured by its own evaluate.py."""

import importlib
import io
import shutil
import sys

import numpy as np
import pytest
import soundfile

from npuseal import runtime
from npuseal.errors import InputError
from projects import REPOSITORY, Folder

EXAMPLE = REPOSITORY / "examples/denoise"
RATE, HOP = 48_000, 480


@pytest.fixture(scope="module")
def example(built):
    """The script as a module, which uses the shared project's bundle."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        module = importlib.import_module("denoise")
        patch.setattr(module, "open_erf", lambda mode: runtime.open(built.bundle(), mode))
        yield module


@pytest.fixture(scope="module")
def enhance(example):
    with example.open_erf("cpu") as erf:
        yield lambda samples: example.Denoiser(erf).enhance(samples)


def hiss(length):
    return np.random.default_rng(7).normal(0, 0.03, length)


def syllables(length, rate=RATE):
    """A buzz that swells in the second half of every half second."""
    phase = 2 * np.pi * np.arange(length) / rate
    return 0.2 * sum(np.sin(150 * k * phase) / k for k in range(1, 12)) * np.maximum(0, -np.sin(2 * phase))


def level(samples):
    return 10 * np.log10(np.mean(samples**2))


def wav(samples, rate=RATE, subtype="PCM_16", kind="WAV"):
    stream = io.BytesIO()
    soundfile.write(stream, samples, rate, subtype, format=kind)
    return stream.getvalue()


@pytest.mark.slow
def test_the_command_builds_its_bundle_and_runs_from_any_folder(project, tmp_path):
    script = shutil.copytree(EXAMPLE, project / "examples/denoise") / "denoise.py"
    elsewhere = Folder(tmp_path)
    elsewhere.write("in.wav", wav(syllables(12 * RATE) + hiss(12 * RATE)))
    printed = elsewhere.run(sys.executable, script, "in.wav", "npu.wav").stdout
    assert "1,201 frames on the NPU simulator (not hardware), 0 on the CPU\n" in printed
    assert project.bundle().is_file()
    assert (tmp_path / "npu.spectrograms.png").read_bytes().startswith(b"\x89PNG")

    printed = elsewhere.run(sys.executable, script, "in.wav", "cpu.wav", "--mode", "cpu").stdout
    assert " 0 frames on the NPU simulator (not hardware), 1,201 on the CPU\n" in printed
    assert (tmp_path / "npu.wav").read_bytes() == (tmp_path / "cpu.wav").read_bytes()
    enhanced, clean = soundfile.read(tmp_path / "npu.wav")[0], syllables(12 * RATE)
    assert level(enhanced - clean) < level(hiss(12 * RATE)) - 3

    assert "error: no.wav: cannot be read" in elsewhere.run(sys.executable, script, "no.wav", "x.wav", status=2).stderr


def test_a_fallback_is_reported_with_its_reason(example):
    counters = runtime.Counters(npu_frames=3, cpu_frames=5, failure="the runner is gone")
    assert example.describe(counters).endswith("5 on the CPU, which took over: the runner is gone")


def test_steady_noise_alone_drops_by_6_db(enhance):
    noise = hiss(3 * RATE)
    assert level(enhance(noise)) <= level(noise) - 6


def test_the_selector_leaves_clean_phrases_as_they_are(enhance):
    clean = np.tile(np.pad(syllables(RATE), (RATE, 0)), 2)
    assert level(enhance(clean) - clean) < level(clean) - 60  # even a wide-open mask, 255/256, would leave -48 dB


def test_a_clean_signal_with_only_short_pauses_keeps_its_level(enhance):
    clean = syllables(4 * RATE)
    assert abs(level(enhance(clean)) - level(clean)) < 1


def test_no_sample_depends_on_input_more_than_a_window_later(enhance):
    noisy, cut = syllables(RATE) + hiss(RATE), 60 * HOP
    changed = np.concatenate([noisy[:cut], 3 * noisy[cut:]])
    first = np.flatnonzero(enhance(noisy) != enhance(changed))[0]
    assert cut - HOP <= first < cut


@pytest.mark.parametrize("length", [1, HOP - 1, HOP, HOP + 1, 5000])
def test_the_length_is_kept(enhance, length):
    assert enhance(hiss(length)).shape == (length,)


def test_the_962_parameters_have_no_negative_slope():
    parameters = np.loadtxt(EXAMPLE / "parameters.csv", delimiter=",")
    assert parameters.shape == (481, 2)
    assert parameters[:, 0].min() >= 0


@pytest.mark.parametrize(
    ("rate", "length", "gains", "subtype", "note"),
    [
        (44_100, 22_051, [1.5, 0.5], "PCM_24", "from stereo"),
        (8_000, 4_001, [1], "PCM_16", "to 48,000 Hz and back"),
        (RATE, 24_000, [4], "FLOAT", "clipped"),
        (96_000, 1, [1], "PCM_U8", "1 samples"),
    ],
)
def test_other_formats_are_converted(example, tmp_path, capsys, rate, length, gains, subtype, note):
    channels = np.outer(syllables(length, rate), gains)
    (tmp_path / "in.wav").write_bytes(wav(channels, rate, subtype))
    example.denoise(tmp_path / "in.wav", tmp_path / "out.wav", "cpu")
    assert note in capsys.readouterr().out
    found = soundfile.info(tmp_path / "out.wav")
    assert (found.samplerate, found.frames, found.channels, found.subtype) == (rate, length, 1, "PCM_16")
    assert np.abs(soundfile.read(tmp_path / "out.wav")[0] - channels.mean(axis=1).clip(-1, 1)).max() < 0.01


REFUSALS = {
    "expected a WAV file: ": lambda: b"",
    "No 'data' chunk": lambda: wav(hiss(9))[:36],
    "it is cut short": lambda: wav(hiss(900))[:-100],
    "found FLAC": lambda: wav(hiss(9), kind="FLAC"),
    "found no samples": lambda: wav(hiss(0)),
    "Hz, found 4,000": lambda: wav(hiss(9), 4_000),
    "Hz, found 384,000": lambda: wav(hiss(9), 384_000),
    "found 3 channels": lambda: wav(np.zeros((9, 3))),
    "at most 600 s": lambda: wav(np.zeros(601 * 8_000, np.int16), 8_000),
    "found nan": lambda: wav([0, np.nan], subtype="FLOAT"),
    "found 32767": lambda: wav([0, 32767.0], subtype="FLOAT"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused_and_nothing_is_written(example, tmp_path, message):
    (tmp_path / "in.wav").write_bytes(REFUSALS[message]())
    with pytest.raises(InputError, match=message):
        example.denoise(tmp_path / "in.wav", tmp_path / "out.wav", "cpu")
    assert [path.name for path in tmp_path.iterdir()] == ["in.wav"]


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("in.wav", "in.wav", "never overwritten"),
        ("link.wav", "in.wav", "never overwritten"),
        ("out.spectrograms.png", "out.wav", "never overwritten"),
        ("in.wav", "folder.wav", "not a file"),
        ("in.wav", "out.mp3", "ends in .wav"),
        ("in.wav", "in.wav/out.wav", "cannot be written"),
    ],
)
def test_a_bad_output_is_refused_and_the_input_is_kept(example, tmp_path, source, output, message):
    (tmp_path / "folder.wav").mkdir()
    (tmp_path / "link.wav").symlink_to("in.wav")
    (tmp_path / source).write_bytes(wav(hiss(9)))
    with pytest.raises(InputError, match=message):
        example.denoise(tmp_path / source, tmp_path / output, "cpu")
    assert (tmp_path / source).read_bytes() == wav(hiss(9))
