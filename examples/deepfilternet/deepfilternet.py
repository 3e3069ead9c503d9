"""Clean a 48 kHz recording with DeepFilterNet3, from its three ONNX files through three sealed bundles."""

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import soundfile

from npuseal import Array, InputError, NpusealError, runtime

RATE, WINDOW, HOP, BANDS, FILTERED_BINS, TAPS, LOOK_AHEAD = 48_000, 960, 480, 32, 96, 5, 2
MEMORY = 0.99  # of the running means that normalise the features
SLOPE = np.sin(np.pi / 2 * np.sin(np.pi * (np.arange(WINDOW) + 0.5) / WINDOW) ** 2)  # Vorbis's window
READS = {"enc": ("feat_erb", "feat_spec"), "erb_dec": ("emb", "e3", "e2", "e1", "e0"), "df_dec": ("emb", "c0")}

Arrays = dict[str, Array]  # whole sequences, in the models' own shapes
Network = Callable[[str, Arrays], Arrays]


def read(path: Path) -> Array:
    samples, rate = soundfile.read(path, always_2d=True)
    if rate != RATE:
        raise InputError(f"{path}: expected {RATE:,} Hz, found {rate:,}", "Resample it.")
    return samples.mean(axis=1)


def band_widths() -> Array:
    """In bins: even on the ERB scale, but at least two."""
    corner, edges = 24.7 * 9.265, [0]
    for share in np.arange(1, BANDS) / BANDS:
        hertz = corner * ((1 + RATE / 2 / corner) ** share - 1)
        edges.append(max(round(hertz * WINDOW / RATE), edges[-1] + 2))
    return np.diff([*edges, WINDOW // 2 + 1])


def spectra(samples: Array) -> Array:
    padded = np.pad(samples, (HOP, WINDOW + LOOK_AHEAD * HOP))
    return np.fft.rfft(np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP] * SLOPE) / WINDOW


def features(bins: Array) -> Arrays:
    def running_mean(rows: Array, mean: Array) -> Array:
        return np.array([mean := MEMORY * mean + (1 - MEMORY) * row for row in rows])

    widths, low = band_widths(), bins[:, :FILTERED_BINS]
    levels = 10 * np.log10(np.add.reduceat(np.abs(bins) ** 2, widths.cumsum() - widths, 1) / widths + 1e-10)
    levels = (levels - running_mean(levels, np.linspace(-60, -90, BANDS))) / 40
    low = low / np.sqrt(running_mean(np.abs(low), np.linspace(1e-3, 1e-4, FILTERED_BINS)))
    return {"feat_erb": np.float32(levels[None, None]), "feat_spec": np.float32([[low.real, low.imag]])}


def through(network: Network, bins: Array) -> Arrays:
    values = features(bins)
    for name, reads in READS.items():
        values |= network(name, {x: values[x] for x in reads})
    return values


def clean(samples: Array, network: Network) -> Array:
    """What the network says in one frame is about the frame that came LOOK_AHEAD before."""
    values = through(network, bins := spectra(samples))
    recent = np.lib.stride_tricks.sliding_window_view(np.pad(bins, [(TAPS - 1, 0), (0, 0)]), TAPS, axis=0)
    result = recent[..., -1 - LOOK_AHEAD] * values["m"][0, 0].repeat(band_widths(), 1)
    filters = values["coefs"].reshape(len(bins), FILTERED_BINS, TAPS, 2) @ [1, 1j]
    result[:, :FILTERED_BINS] = (recent[:, :FILTERED_BINS] * filters).sum(-1)
    frames = np.fft.irfft(result[LOOK_AHEAD:]) * WINDOW * SLOPE
    return (frames[1:, :HOP] + frames[:-1, HOP:]).ravel()[: len(samples)]


def time_axis(name: str) -> int:
    return 1 if name in {"emb", "coefs"} else 2


def frames_of(values: Arrays) -> Arrays:
    return {x: np.stack(np.split(each, each.shape[time_axis(x)], time_axis(x))) for x, each in values.items()}


def in_floats(folder: Path) -> Network:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import; without it, ONNX Runtime tries the network
    import onnxruntime

    def run(name: str, inputs: Arrays) -> Arrays:
        session = onnxruntime.InferenceSession(folder / f"{name}.onnx")
        return dict(zip((y.name for y in session.get_outputs()), session.run(None, inputs), strict=True))

    return run


def seal(folder: Path, calibration: Array, target: str) -> dict[str, Path]:
    values = through(in_floats(folder), spectra(calibration))
    for name, reads in READS.items():
        np.savez(f"{name}-samples.npz", **frames_of({x: values[x] for x in reads}))
        options = [f"model={folder / name}.onnx", "stream=S", f"calibrate={name}-samples.npz", f"target={target}"]
        subprocess.run([sys.executable, "-m", "npuseal", "build", *options], check=True)
    return {name: Path(f"dist/{name}-{target}.tar") for name in READS}


def in_bundles(sessions: Mapping[str, runtime.Session]) -> Network:
    """A frame at a time. Each session carries its own state."""

    def run(name: str, inputs: Arrays) -> Arrays:
        tensors, frames = sessions[name].graph.by_name, frames_of(inputs)
        results = [
            sessions[name].run({x: tensors[x].quantise(each) for x, each in zip(frames, frame, strict=True)})
            for frame in zip(*frames.values(), strict=True)
        ]
        wanted = results[0].keys() & {"m", "coefs", *READS["erb_dec"], *READS["df_dec"]}
        return {y: np.concatenate([tensors[y].dequantise(each[y]) for each in results], time_axis(y)) for y in wanted}

    return run


def si_sdr(found: Array, wanted: Array) -> float:
    target = wanted * (found @ wanted) / (wanted @ wanted)
    return float(10 * np.log10((target @ target) / np.sum((found - target) ** 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder with enc.onnx, erb_dec.onnx and df_dec.onnx")
    parser.add_argument("source", type=Path, metavar="IN.wav")
    parser.add_argument("output", type=Path, metavar="OUT.wav")
    parser.add_argument("--calibrate", type=Path, required=True, metavar="WAV", help="other noisy speech")
    parser.add_argument("--clean", type=Path, metavar="WAV", help="IN.wav without its noise, to score against")
    parser.add_argument("--mode", default="cpu", choices=("cpu", "strict"), help="strict runs the far slower simulator")
    parser.add_argument("--target", default="imx8mp")
    given = parser.parse_args()
    noisy, bundles = read(given.source), seal(given.models, read(given.calibrate), given.target)
    with contextlib.ExitStack() as stack:
        sessions = {name: stack.enter_context(runtime.open(path, given.mode)) for name, path in bundles.items()}
        sealed = clean(noisy, in_bundles(sessions))
    soundfile.write(given.output, sealed.clip(-1, 1), RATE)
    original, place = (
        clean(noisy, in_floats(given.models)),
        "simulator" if given.mode == "strict" else "chip's reference",
    )
    print(f"Wrote {given.output}, by the {place}, not on hardware")
    print(f"  it is within {si_sdr(sealed, original):.1f} dB of the float model's result")
    for name, found in {"noisy": noisy, "float model": original, "bundles": sealed}.items() if given.clean else ():
        print(f"  {name:12} SI-SDR {si_sdr(found, read(given.clean)):5.2f} dB")


if __name__ == "__main__":
    try:
        main()
    except (NpusealError, soundfile.LibsndfileError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
