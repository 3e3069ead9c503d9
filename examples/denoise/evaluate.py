"""Measure the quality gates and the latency, on voices and noises that training did not see."""

import argparse
import time
import zipfile
from collections.abc import Iterable
from pathlib import Path

import corpus
import numpy as np
import soundfile
from audio import resample
from corpus import at_level, level
from denoise import describe, open_erf, run
from pipeline import RATE, Denoiser, hops
from pystoi import stoi

from npuseal import Array, RefusedError, Session

SEED, LENGTH, SPEECH_LEVEL, SNRS = 1, 12 * RATE, -26, (0, 5, 10)
SPEAKERS = (  # in Debian's pocketsphinx-testdata and alsa-utils
    "usr/share/pocketsphinx/test/data/librivox/*.wav",
    "usr/share/pocketsphinx/test/data/cards/*.wav",
    "usr/share/sounds/alsa/*_*.wav",
)
AMBIENCE = "usr/share/games/ufoai/base/0snd.pk3"  # in Debian's ufoai-sound
PLACES = ("arcticwind", "city_abnd_ufoai_atm", "fire", "minepump03", "sand-city", "thunder2", "waterfontain")


def load(file: object) -> Array:
    samples, rate = soundfile.read(file, always_2d=True)
    return resample(samples.mean(axis=1), rate)


def recorded_voices(root: Path) -> list[Array]:
    speakers = (sorted(root.glob(pattern)) for pattern in SPEAKERS)
    return [np.concatenate([load(path) for path in paths])[:LENGTH] for paths in speakers if paths]


def natural_noises(root: Path) -> dict[str, Array]:
    if not (root / AMBIENCE).is_file():
        return {}
    with zipfile.ZipFile(root / AMBIENCE) as archive:
        return {name: np.resize(load(archive.open(f"sound/ambience/{name}.ogg")), LENGTH) for name in PLACES}


def si_sdr(found: Array, clean: Array) -> float:
    target = clean * (found @ clean) / (clean @ clean)
    return level(target) - level(found - target)


def mixtures(erf: Session, voices: list[Array], noises: Iterable[Array]) -> tuple[list[float], list[float]]:
    """The gain in SI-SDR and the change in STOI, for every voice in every noise at every SNR."""
    gains, changes = [], []
    for noise in noises:
        for clean in voices:
            for snr in SNRS:
                noisy = clean + at_level(noise[: len(clean)], SPEECH_LEVEL - snr)
                enhanced = Denoiser(erf).enhance(noisy)
                gains.append(si_sdr(enhanced, clean) - si_sdr(noisy, clean))
                changes.append(stoi(clean, enhanced, RATE) - stoi(clean, noisy, RATE))
    return gains, changes


def gate(title: str, values: list[float], least: float, most: float = np.inf, digits: int = 2) -> None:
    """Prints a row of a Markdown table. The median is what is judged."""
    wanted = f"≥ {least:g}" if most == np.inf else f"{least:g} to {most:g}"
    if not values:
        print(f"| {title} | {wanted} | | | | unmeasured |")
        return
    low, median, high = (f"{value:+.{digits}f}" for value in np.percentile(values, [0, 50, 100]))
    passing = f"{sum(least <= value <= most for value in values)} of {len(values)}"
    verdict = "met" if least <= np.median(values) <= most else "**not met**"
    print(f"| {title} | {wanted} | {median} | {low} to {high} | {passing} | {verdict} |", flush=True)


def quality(erf: Session, voices: dict[str, list[Array]], noises: dict[str, dict[str, Array]]) -> None:
    def change(samples: Array) -> float:
        return level(Denoiser(erf).enhance(samples)) - level(samples)

    print("| Measure | Gate | Median | Range | Clips that pass | Result |\n|---|---|---|---|---|---|")
    for origin, least in (("synthetic", 3), ("natural", 1)):
        for kind, clips in voices.items():
            gains, changes = mixtures(erf, clips, noises[origin].values())
            gate(f"SI-SDR gain, dB: {kind} speech, {origin} noise", gains, least)
            gate(f"STOI change: {kind} speech, {origin} noise", changes, -0.02, digits=3)
        drops = [-change(at_level(noise, SPEECH_LEVEL)) for noise in noises[origin].values()]
        gate(f"Attenuation, dB: {origin} noise alone", drops, 6)
    for kind, clips in voices.items():
        gate(f"Level change, dB: clean {kind} speech", [change(clip) for clip in clips], -1, 1)


def timed(erf: Session, samples: Array) -> Array:
    denoiser, enhanced, milliseconds = Denoiser(erf), [], []
    for hop in hops(samples):
        start = time.perf_counter()
        enhanced.append(denoiser(hop))
        milliseconds.append(1000 * (time.perf_counter() - start))
    p50, p95, p99, worst = np.percentile(milliseconds, [50, 95, 99, 100])
    late = sum(each > 10 for each in milliseconds)
    print(f"{erf.mode}: {describe(erf.counters)}")
    print(f"  ms a hop: p50 {p50:.2f}, p95 {p95:.2f}, p99 {p99:.2f}, worst {worst:.2f}; {late} took over 10 ms")
    return np.concatenate(enhanced)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, nargs="?", default="/", help="where the Debian packages are unpacked")
    root, random = parser.parse_args().root, np.random.default_rng(SEED)
    spoken = [corpus.speak(voice, corpus.HELD_OUT_TEXT) for voice in corpus.HELD_OUT_VOICES]
    voices = {
        kind: [at_level(clip, SPEECH_LEVEL) for clip in clips]
        for kind, clips in (("synthesised", spoken), ("recorded", recorded_voices(root)))
    }
    synthetic = {kind: corpus.noise(kind, LENGTH, random) for kind in corpus.HELD_OUT_NOISES}
    noisy = np.resize(voices["synthesised"][0], LENGTH) + at_level(synthetic["fan"], SPEECH_LEVEL - 5)
    with open_erf("cpu") as cpu:
        with open_erf("strict") as npu:
            differing = np.count_nonzero(timed(npu, noisy) != timed(cpu, noisy))
        if differing:
            raise RefusedError(f"the simulator and the CPU differ in {differing:,} samples")
        print("The simulator and the CPU agree in every sample. The rest runs on the CPU.\n")
        quality(cpu, voices, {"synthetic": synthetic, "natural": natural_noises(root)})


if __name__ == "__main__":
    run(main)
