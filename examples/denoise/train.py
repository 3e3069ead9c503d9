"""Learn a non-negative slope and a bias for each bin, and write them to parameters.csv."""

import argparse

import corpus
import numpy as np
from denoise import run
from pipeline import BINS, PARAMETERS, RATE, Analyser, hops, stft
from scipy.optimize import minimize
from scipy.special import erf

from npuseal import Array, files

SEED, CLIPS = 0, 150
RATIOS = np.linspace(-6, 12, 181)
SHARING = 0.2  # espeak-ng is silent above 11 kHz; left to themselves, those bins would learn to stay shut


def gather(random: np.random.Generator) -> Array:
    """A mask m has the error m²|noisy|² - 2m Re(noisy clean*) + a constant. Sums both terms by bin and by ratio."""
    sums = np.zeros((2, BINS, len(RATIOS)))
    for _ in range(CLIPS):
        voice, text = random.choice(corpus.TRAINING_VOICES), random.choice(corpus.TRAINING_TEXTS)
        speech = corpus.speak(voice, text, random.integers(130, 190), random.integers(30, 70))
        speech = corpus.at_level(np.pad(speech, (random.integers(RATE), RATE)), random.uniform(-5, 15))
        noise = corpus.at_level(corpus.noise(random.choice(corpus.TRAINING_NOISES), len(speech), random), 0)
        analyse = Analyser()
        noisy, ratio, is_clean = map(np.array, zip(*map(analyse, hops(speech + noise)), strict=True))
        cells = (np.arange(BINS), np.digitize(ratio[~is_clean], (RATIOS[1:] + RATIOS[:-1]) / 2))
        for total, other in zip(sums, (noisy, stft(speech)), strict=True):
            np.add.at(total, cells, (noisy * other.conj()).real[~is_clean])
    sums /= sums[0].sum(axis=1, keepdims=True)
    return sums + SHARING * sums.mean(axis=1, keepdims=True)


def fit(square: Array, cross: Array) -> Array:
    def error(parameters: Array) -> float:
        mask = (1 + erf(parameters[0] * RATIOS + parameters[1])) / 2
        return mask**2 @ square - 2 * mask @ cross

    return minimize(error, [1, -1], bounds=[(0, None), (None, None)], tol=1e-12).x


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = map(fit, *gather(np.random.default_rng(SEED)))
    lines = ["# slope,bias for each bin of 50 Hz; written by train.py", *(f"{a:.3f},{b:.3f}" for a, b in rows), ""]
    files.write(PARAMETERS, "\n".join(lines).encode())
    print(f"Wrote {PARAMETERS}")


if __name__ == "__main__":
    run(main)
