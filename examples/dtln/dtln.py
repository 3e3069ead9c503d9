"""Clean a 16 kHz recording with the first stage of DTLN, from its ONNX file through a sealed bundle."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from pystoi import stoi

from npuseal import Array, InputError, NpusealError, runtime

RATE, WINDOW, HOP = 16_000, 512, 128
MAGNITUDES, STATE_IN, STATE_OUT = "input_2", "input_3", "tf_op_layer_stack_2"

Masker = Callable[[Array], Array]  # from one frame's magnitudes to its mask; it remembers the frames before


def read(path: Path) -> Array:
    samples, rate = soundfile.read(path, always_2d=True)
    if rate != RATE:
        raise InputError(f"{path}: expected {RATE:,} Hz, found {rate:,}", "Resample it.")
    return samples.mean(axis=1)


def spectra(samples: Array) -> Array:
    """A frame for each hop, in the model's shape."""
    padded = np.pad(samples, (WINDOW - HOP, WINDOW))
    return np.fft.rfft(np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP])[:, None, None]


def clean(samples: Array, masker: Masker) -> Array:
    result = np.zeros(len(samples) + 2 * WINDOW)
    for number, bins in enumerate(spectra(samples)):
        result[number * HOP :][:WINDOW] += np.fft.irfft(bins * masker(np.abs(bins))).ravel() * HOP / WINDOW
    return result[WINDOW - HOP :][: len(samples)]


def seal(model: Path, calibration: Array, method: str, target: str) -> Path:
    np.savez("dtln-samples.npz", **{MAGNITUDES: np.abs(spectra(calibration))})
    options = ["calibrate=dtln-samples.npz", f"method={method}", f"state.{STATE_IN}={STATE_OUT}", f"target={target}"]
    subprocess.run([sys.executable, "-m", "npuseal", "build", f"model={model}", *options], check=True)
    return Path(f"dist/{model.stem}-{target}.tar")


def sealed_masker(session: runtime.Session) -> Masker:
    """The session carries the state."""
    x, y = session.graph.select([MAGNITUDES, session.graph.outputs[0]])
    return lambda magnitudes: y.dequantise(session.run({x.name: x.quantise(magnitudes)})[y.name])


def float_masker(model: Path) -> Masker:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import; without it, ONNX Runtime tries the network
    import onnxruntime

    session, feeds = onnxruntime.InferenceSession(model), {STATE_IN: np.zeros((1, 2, 128, 2), np.float32)}

    def masker(magnitudes: Array) -> Array:
        mask, feeds[STATE_IN] = session.run(None, feeds | {MAGNITUDES: np.float32(magnitudes)})
        return np.asarray(mask)

    return masker


def si_sdr(found: Array, wanted: Array) -> float:
    target = wanted * (found @ wanted) / (wanted @ wanted)
    return float(10 * np.log10((target @ target) / np.sum((found - target) ** 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="DTLN's model_1.onnx")
    parser.add_argument("source", type=Path, metavar="IN.wav")
    parser.add_argument("output", type=Path, metavar="OUT.wav")
    parser.add_argument("--calibrate", type=Path, required=True, metavar="WAV", help="other noisy speech")
    parser.add_argument("--clean", type=Path, metavar="WAV", help="IN.wav without its noise, to score against")
    parser.add_argument("--method", default="float16", choices=("float16", "minmax", "percentile"))
    parser.add_argument("--target", default="imx8mp")
    given = parser.parse_args()
    noisy = read(given.source)
    with runtime.open(seal(given.model, read(given.calibrate), given.method, given.target), "strict") as session:
        sealed = clean(noisy, sealed_masker(session))
    soundfile.write(given.output, sealed.clip(-1, 1), RATE)
    original = clean(noisy, float_masker(given.model))
    print(f"Wrote {given.output}: {session.counters.npu_frames:,} frames on the simulator, not on hardware")
    print(f"  it is within {si_sdr(sealed, original):.1f} dB of the float model's result")
    for name, found in {"noisy": noisy, "float model": original, "bundle": sealed}.items() if given.clean else ():
        wanted = read(given.clean)
        print(f"  {name:12} SI-SDR {si_sdr(found, wanted):5.2f} dB, STOI {stoi(wanted, found, RATE):.3f}")


if __name__ == "__main__":
    try:
        main()
    except (NpusealError, soundfile.LibsndfileError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
