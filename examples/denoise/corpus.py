"""Synthesised speech and noise. Training and evaluation share no voice, sentence or kind of noise."""

import io
import shutil
import subprocess

import numpy as np
import soundfile
from audio import resample
from numpy.random import Generator
from pipeline import RATE

from npuseal import Array, BlockedError

TRAINING_VOICES = [f"en-us+{name}" for name in ("m1", "m2", "m3", "m4", "f1", "f2", "f3", "klatt", "Annie", "david")]
TRAINING_TEXTS = [
    "Please move the meeting to Thursday, because the shipment has not left the harbour.",
    "Six fresh peaches sat in a shallow dish. Nobody thought to wash them.",
    "Can you hear me now? I was saying that the budget looks rather thin this year.",
    "The old bridge shakes whenever a lorry goes over, so we usually take the ferry.",
    "Judge each change by what it measures, and write down anything that surprises you.",
]
HELD_OUT_VOICES = [f"en+{name}" for name in ("m7", "f5", "linda", "robert")]  # as "en-gb", all four are one voice
HELD_OUT_TEXT = "Our visitors arrive at quarter past five. Fetch some chairs, and ask whether they would like soup."
TRAINING_NOISES = ("tilted", "bumpy", "drifting")
HELD_OUT_NOISES = ("fan", "mains", "band", "surf")


def speak(voice: str, text: str, speed: int = 160, pitch: int = 50) -> Array:
    if not shutil.which("espeak-ng"):
        raise BlockedError("espeak-ng is not installed", "On Debian: apt-get install espeak-ng")
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", str(speed), "-p", str(pitch), text]
    return resample(*soundfile.read(io.BytesIO(subprocess.check_output(command, timeout=60))))


def noise(kind: str, length: int, random: Generator) -> Array:
    hertz, seconds = np.fft.rfftfreq(length, 1 / RATE).clip(50), np.arange(length) / RATE

    def shaped(gain: Array) -> Array:
        return at_level(np.fft.irfft(gain * np.fft.rfft(random.normal(size=length)), length), 0)

    def harmonics(base: float, count: int) -> Array:
        tones = (np.sin(2 * np.pi * (base * k * seconds + random.random())) / k for k in range(1, count + 1))
        return at_level(sum(tones), 0)

    def wander(axis: Array, knots: int, decibels: float) -> Array:
        return 10 ** (np.interp(axis, np.linspace(axis[0], axis[-1], knots), random.normal(0, decibels, knots)) / 20)

    return {
        "tilted": lambda: shaped(hertz ** -random.random()),  # from white to brown
        "bumpy": lambda: shaped(hertz**-0.5 * wander(np.log(hertz), 10, 6)),
        "drifting": lambda: shaped(hertz ** -random.random()) * wander(seconds, 8, 2),
        "fan": lambda: shaped(1 / np.hypot(1, hertz / 600)) + 0.5 * harmonics(random.uniform(90, 180), 6),
        "mains": lambda: harmonics(50, 40) + 0.3 * shaped(np.ones_like(hertz)),
        "band": lambda: shaped((hertz > 300) & (hertz < 3400)),
        "surf": lambda: shaped(hertz**-0.5) * (1 + 0.5 * np.sin(2 * np.pi * (0.3 * seconds + random.random()))),
    }[kind]()


def level(samples: Array) -> float:
    """Mean power, in dB."""
    return float(10 * np.log10(np.mean(samples**2)))


def at_level(samples: Array, decibels: float) -> Array:
    return samples * 10 ** ((decibels - level(samples)) / 20)
