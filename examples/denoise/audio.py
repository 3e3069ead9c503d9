"""WAV files in and out, and pictures of them."""

import io
import re
from pathlib import Path

import numpy as np
import soundfile
from matplotlib.figure import Figure
from pipeline import HOP, RATE, WINDOW, stft
from scipy.signal import resample_poly

from npuseal import Array, InputError, files

MAX_BYTES, MAX_SECONDS, MAX_CHANNELS = 256 << 20, 600, 2
MIN_RATE, MAX_RATE = 8_000, 192_000
MAX_PEAK = 16  # a float WAV may overshoot full scale, which is 1, but one far above it was never scaled
MAX_COLUMNS = 2_000


def read_wav(path: Path) -> tuple[Array, int]:
    """The samples, with a column for each channel, and their rate."""
    try:
        with soundfile.SoundFile(io.BytesIO(files.read(path, MAX_BYTES))) as sound:
            _check_header(path, sound)
            samples, rate = sound.read(sound.frames, always_2d=True), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path}: expected a WAV file: {error.error_string}") from None
    if not len(samples):
        raise InputError(f"{path}: expected audio, found no samples")
    if not (peak := np.abs(samples).max()) <= MAX_PEAK:  # NaN fails this too
        raise InputError(f"{path}: expected samples of about -1 to 1, found {peak:g}", "Export it again, normalised.")
    return samples, rate


def _check_header(path: Path, sound: soundfile.SoundFile) -> None:
    rate = sound.samplerate
    if sound.format not in {"WAV", "WAVEX", "RF64"}:
        raise InputError(f"{path}: expected a WAV file, found {sound.format}", "Convert it to WAV.")
    # libsndfile reads what there is, and only logs the rest. A WAV that was piped claims the largest size that it can.
    if (cut := re.search(r"data : (\d+) \(should be (\d+)\)", sound.extra_info)) and int(cut[1]) < 0x7FFF0000:
        raise InputError(f"{path}: it is cut short: expected {cut[1]} bytes of sound, found {cut[2]}", "Copy it again.")
    if not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(f"{path}: expected {MIN_RATE:,} to {MAX_RATE:,} Hz, found {rate:,}", "Resample it to 48 kHz.")
    if sound.channels > MAX_CHANNELS:
        raise InputError(f"{path}: expected mono or stereo, found {sound.channels} channels", "Mix it to mono.")
    if sound.frames > MAX_SECONDS * rate:
        raise InputError(f"{path}: expected at most {MAX_SECONDS} s, found {sound.frames / rate:,.1f}", "Split it.")


def resample(samples: Array, rate: int, to: int = RATE) -> Array:
    return resample_poly(samples, to, rate)


def write_wav(path: Path, samples: Array, rate: int) -> int:
    """Writes 16-bit PCM, and returns how many samples were clipped."""
    codes, stream = np.rint(samples * 32768), io.BytesIO()
    clipped = np.clip(codes, -32768, 32767).astype(np.int16)
    soundfile.write(stream, clipped, rate, "PCM_16", format="WAV")
    files.write(path, stream.getvalue())
    return np.count_nonzero(clipped != codes)


def draw(path: Path, before: Array, after: Array, top_hertz: float) -> None:
    """Two spectrograms on one colour scale."""
    figure, stream = Figure(figsize=(11, 7), layout="constrained"), io.BytesIO()
    panels = figure.subplots(2, sharex=True)
    for panel, title, samples in zip(panels, ("Before", "After"), (before, after), strict=True):
        power = np.abs(stft(samples) / (WINDOW.sum() / 2)) ** 2
        extent = (0, len(power) * HOP / RATE, 0, RATE / 2000)
        columns = [part.mean(axis=0) for part in np.array_split(power, min(len(power), MAX_COLUMNS))]
        level = 10 * np.log10(np.transpose(columns) + 1e-20)
        image = panel.imshow(level, "magma", vmin=-100, vmax=-20, origin="lower", aspect="auto", extent=extent)
        panel.set(title=title, ylabel="kHz", ylim=(0, top_hertz / 1000))
    panels[-1].set_xlabel("seconds")
    figure.colorbar(image, ax=panels, label="dB of full scale")
    figure.savefig(stream, format="png")
    files.write(path, stream.getvalue())
