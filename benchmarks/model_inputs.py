"""Realistic inputs for the public models, from the photographs and recordings in two Debian packages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image
from scipy.ndimage import gaussian_filter

from npuseal import Array

PICTURES = "usr/lib/python3/dist-packages/skimage/data"
PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "camera.png", "motorcycle_left.png", "rocket.jpg")
SPEECH = "usr/share/pocketsphinx/test/data/librivox"

# It gives real numbers, with a leading axis of frames. Another seed gives other frames.
Source = Callable[[Path, int, int], Array]


def pictures(
    height: int, width: int, low: float, high: float, names: tuple[str, ...] = PHOTOGRAPHS, *, planes: bool = False
) -> Source:
    """Random crops."""

    def make(data: Path, count: int, seed: int) -> Array:
        random, frames = np.random.default_rng(seed), []
        for number in range(count):
            image = Image.open(data / PICTURES / names[number % len(names)]).convert("RGB")
            size = np.array(image.size) * random.uniform(0.5, 1)
            corner = random.uniform(0, image.size - size)
            frames.append(np.asarray(image.resize((width, height), box=(*corner, *corner + size))))
        reals = np.stack(frames) / 255 * (high - low) + low
        return (reals.transpose(0, 3, 1, 2) if planes else reals)[:, None]

    return make


def speech(window: int, hop: int, feature: Callable[[Array], Array]) -> Source:
    """Consecutive frames of a reader's voice, in white noise."""

    def make(data: Path, count: int, seed: int) -> Array:
        paths = sorted((data / SPEECH).glob("*.wav"))
        sound = np.concatenate([soundfile.read(path)[0] for path in paths[3 * seed :]])
        sound += np.random.default_rng(seed).normal(0, sound.std() / 3, len(sound))
        return feature(np.lib.stride_tricks.sliding_window_view(sound, window)[::hop][:count])

    return make


def noise(shape: tuple[int, ...], middle: float, spread: float) -> Source:
    """Smooth noise, from quiet to loud, for a model whose features come from a front end of its own."""

    def make(_data: Path, count: int, seed: int) -> Array:
        rough = np.random.default_rng(seed).normal(size=(count, *shape))
        smooth = gaussian_filter(rough, [0, *(2 * (size > 3) for size in shape)])
        return middle + smooth / smooth.std() * np.geomspace(spread / 15, spread, count).reshape(-1, *[1] * len(shape))

    return make


def magnitudes(frames: Array) -> Array:
    return np.abs(np.fft.rfft(frames))[:, None, None]


def spectrum(frames: Array) -> Array:
    bins = np.fft.rfft(frames * np.sqrt(np.hanning(513)[:-1]))
    return np.stack([bins.real, bins.imag], -1)[:, None, :, None]


@dataclass(frozen=True)
class Recipe:
    source: Source
    calibrated: str = ""  # the input's name, if the model is a float one
    state: dict[str, str] = field(default_factory=dict)
    unread: dict[str, Array] = field(default_factory=dict)  # inputs that ONNX Runtime wants all the same
    seals: bool = True

    def arguments(self, data: Path, folder: Path) -> list[str]:
        """For scons. The samples are saved in `folder`."""
        if not self.calibrated:
            return []
        np.savez(folder / "samples.npz", **{self.calibrated: self.source(data, 400 if self.state else 24, 0)})
        return [f"calibrate={folder / 'samples.npz'}", *(f"state.{x}={y}" for x, y in self.state.items())]


CACHES = {f"{each}_cache": f"{each}_cache_out" for each in ("conv", "tra", "inter")}
FACES = ("astronaut.png", "camera.png")
MODELS = {
    "ad01.tflite": Recipe(noise((1, 640), 0, 23)),
    "micro_speech.tflite": Recipe(noise((1, 1960), 13, 6)),
    "kws_dscnn.tflite": Recipe(noise((1, 49, 10, 1), 0, 35)),
    "okay_nabu.tflite": Recipe(noise((1, 3, 40), 13, 6)),
    "resnet8.tflite": Recipe(pictures(32, 32, 0, 255)),
    "mnv1_025_128.tflite": Recipe(pictures(128, 128, -1, 1)),
    "mnv2_ptq.tflite": Recipe(pictures(224, 224, -1, 1)),
    "dtln_int8.tflite": Recipe(speech(512, 128, magnitudes)),
    "mp_face_landmark.tflite": Recipe(pictures(192, 192, 0, 1, FACES), "input_1"),
    "mp_selfie.tflite": Recipe(pictures(256, 256, 0, 1, FACES), "input_1"),
    "yunet.onnx": Recipe(pictures(320, 320, 0, 255, planes=True), "input"),
    "fastestdet.onnx": Recipe(pictures(352, 352, 0, 1, planes=True), "input.1"),
    "ppocr_cls.onnx": Recipe(pictures(48, 192, -1, 1, ("page.png", "text.png"), planes=True), "x"),
    "silero_vad.onnx": Recipe(
        speech(576, 512, lambda x: x[:, None]), "input", {"state": "stateN"}, {"sr": np.array(16000)}
    ),
    "dtln1.onnx": Recipe(speech(512, 128, magnitudes), "input_2", {"input_3": "tf_op_layer_stack_2"}),
    "gtcrn.onnx": Recipe(speech(512, 256, spectrum), "mix", state=CACHES),
    "movenet.tflite": Recipe(pictures(192, 192, 0, 255, FACES), seals=False),
}
