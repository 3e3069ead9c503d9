"""From WAV files to the frames of a model that takes a waveform."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npuseal import files
from npuseal.data.samples import Samples
from npuseal.errors import InputError, require_extra
from npuseal.graph.model import Array, Shape

SUFFIXES = {".wav"}


def sound_samples(paths: Sequence[Path], name: str, shape: Shape, rate: int | None, *, is_stream: bool) -> Samples:
    """A stream has every frame of every file. Otherwise each file is one sample, cut or filled with silence."""
    if (size := math.prod(shape)) != max(shape):
        hint = "If the model takes features of the sound, compute them and save them with numpy.save."
        raise InputError(f"{paths[0]}: expected an input for a waveform, found {name!r} {list(shape)}", hint)
    read, frames = functools.lru_cache(1)(_read), list[tuple[Path, int]]()
    for path in paths:
        wave, found = read(path)
        if found != (rate := rate or found):
            raise InputError(f"{path}: expected {rate:,} Hz, found {found:,} Hz", "Resample it to the model's rate.")
        frames += [(path, start) for start in range(0, len(wave) if is_stream else 1, size)]

    def frame(index: int) -> dict[str, Array]:
        path, start = frames[index]
        wave = read(path)[0][start : start + size]
        return {name: np.pad(wave, (0, size - len(wave))).reshape(shape)}

    return Samples([path.name for path, _ in frames], frame)


def _read(path: Path) -> tuple[Array, int]:
    require_extra("onnx", "WAV files", "soundfile")
    import soundfile

    with files.opened(path) as stream:
        try:
            channels, rate = soundfile.read(stream, always_2d=True)
        except soundfile.LibsndfileError as error:
            raise InputError(f"{path}: expected a WAV file: {error.error_string}", "Remove it.") from None
    if not (channels.size and np.isfinite(channels).all()):
        raise InputError(
            f"{path}: expected sound, found {'NaN or infinity' if channels.size else 'none'}", "Remove it."
        )
    return channels.mean(1), rate
