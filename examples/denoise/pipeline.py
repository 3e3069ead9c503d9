"""The denoiser, one hop at a time: STFT, noise estimate, learned affine map, Erf, selector, overlap-add."""

from pathlib import Path

import numpy as np

from npuseal import Array, Session

RATE, HOP, BINS = 48_000, 480, 481
WINDOW = np.sin(np.pi * np.arange(2 * HOP) / (2 * HOP))  # applied twice; its overlapping squares sum to one
PARAMETERS = Path(__file__).with_name("parameters.csv")
MEMORY = 150  # frames in which speech is expected to leave each bin at least once
SETTLING = 5  # frames before the running mean is steady enough for its minimum to be kept
MINIMUM_TO_MEAN = 1.9  # in steady noise, the minimum lies about this far below the mean
NEGLIGIBLE = 10 ** (-25 / 10)  # noise with less than this share of a frame's power is left in it
SILENCE = 1e-10  # far below the rounding noise of 16 bits


class Analyser:
    """Follows the noise by minimum statistics, from this hop and earlier ones alone."""

    def __init__(self) -> None:
        self._previous, self._frames = np.zeros(HOP), 0
        self._fast, self._slow = np.zeros(BINS), np.zeros(BINS)
        self._history = np.full((MEMORY, BINS), np.inf)

    def __call__(self, hop: Array) -> tuple[Array, Array, bool]:
        """The frame's spectrum, each bin's log ratio of power to noise, and whether the frame is clean already."""
        spectrum = np.fft.rfft(WINDOW * np.concatenate([self._previous, hop]))
        self._previous, self._frames = hop.copy(), self._frames + 1
        power = np.convolve(np.abs(spectrum) ** 2, [0.25, 0.5, 0.25], "same") + SILENCE
        self._fast += 0.6 * (power - self._fast)
        self._slow += max(0.15, 1 / self._frames) * (power - self._slow)
        self._history[max(self._frames, SETTLING) % MEMORY] = self._slow
        noise = MINIMUM_TO_MEAN * self._history.min(axis=0)
        return spectrum, np.log(self._fast / noise), bool(noise.sum() < NEGLIGIBLE * power.sum())


class Denoiser:
    """Takes 10 ms of audio, and gives the enhanced 10 ms that came before it."""

    def __init__(self, erf: Session) -> None:
        self._erf, self._analyse, self._tail = erf, Analyser(), np.zeros(HOP)
        self._slope, self._bias = np.loadtxt(PARAMETERS, delimiter=",", unpack=True)
        self.passed_through = 0

    def __call__(self, hop: Array) -> Array:
        spectrum, ratio, is_clean = self._analyse(hop)
        tensors = self._erf.graph.by_name
        codes = self._erf(tensors["x"].quantise(self._slope * ratio + self._bias))
        mask = 1 if is_clean else (1 + tensors["y"].dequantise(codes)) / 2
        self.passed_through += is_clean
        frame = WINDOW * np.fft.irfft(mask * spectrum)
        finished, self._tail = self._tail + frame[:HOP], frame[HOP:]
        return finished

    def enhance(self, samples: Array) -> Array:
        """A whole recording, with the delay taken out."""
        return np.concatenate([self(hop) for hop in hops(samples)])[HOP : HOP + len(samples)]


def hops(samples: Array) -> Array:
    """Whole hops, then a silent one to flush the overlap."""
    return np.pad(samples, (0, -len(samples) % HOP + HOP)).reshape(-1, HOP)


def stft(samples: Array) -> Array:
    """The spectra that an Analyser sees, all at once."""
    current = hops(samples)
    return np.fft.rfft(WINDOW * np.hstack([np.roll(current, 1, axis=0), current]))
