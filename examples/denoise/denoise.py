"""Take the steady noise out of speech, through the sealed erf_mask bundle."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import get_args

import audio
from pipeline import RATE, Denoiser

from npuseal import BlockedError, InputError, NpusealError, Project, runtime

PROJECT = Project(Path(__file__).resolve().parents[2])
BUNDLE = PROJECT.root / "dist/erf_mask-sim.tar"


def open_erf(mode: runtime.Mode) -> runtime.Session:
    """The build decides whether the bundle is current, and does nothing if it is."""
    command = [sys.executable, "-m", "npuseal", "build", "graph=erf_mask"]
    if subprocess.run(command, cwd=PROJECT.root, stdout=sys.stderr, check=False).returncode:
        raise BlockedError(f"{BUNDLE} was not built; the reason is above", "`npuseal doctor` checks this machine.")
    return runtime.open(BUNDLE, mode, project=PROJECT)


def describe(counters: runtime.Counters) -> str:
    text = f"{counters.npu_frames:,} frames on the NPU simulator (not hardware), {counters.cpu_frames:,} on the CPU"
    return f"{text}, which took over: {counters.failure}" if counters.failure else text


def check_output(path: Path, source: Path) -> None:
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long
        return
    if path.samefile(source):
        raise InputError(f"{path}: this is the input, which is never overwritten", "Choose another name for OUT.wav.")
    if not path.is_file():
        raise InputError(f"{path}: exists, and is not a file", "Choose another name for OUT.wav.")


def denoise(source: Path, output: Path, mode: runtime.Mode) -> None:
    channels, rate = audio.read_wav(source)
    if output.suffix.lower() != ".wav":
        raise InputError(f"{output}: expected a name that ends in .wav")
    picture = output.with_suffix(".spectrograms.png")
    check_output(output, source)
    check_output(picture, source)

    before = audio.resample(channels.mean(axis=1), rate)
    with open_erf(mode) as erf:
        denoiser = Denoiser(erf)
        after = denoiser.enhance(before)
    clipped = audio.write_wav(output, audio.resample(after, RATE, rate)[: len(channels)], rate)
    audio.draw(picture, before, after, min(rate, RATE) / 2)

    print(f"Wrote {output}: {len(channels):,} samples of 16-bit mono at {rate:,} Hz")
    if channels.shape[1] > 1:
        print("  mixed     from stereo")
    if rate != RATE:
        print(f"  resampled to {RATE:,} Hz and back")
    if clipped:
        print(f"  clipped   {clipped:,} samples at full scale")
    print(f"  Erf       {describe(erf.counters)}")
    print(f"  selector  {denoiser.passed_through:,} frames had negligible noise and were left unmasked")
    print(f"  picture   {picture}")


def run(script: Callable[[], None]) -> None:
    """Ends as npuseal's own commands do: with a message and a status."""
    try:
        script()
    except NpusealError as error:
        print(f"{error.verdict}: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, metavar="IN.wav")
    parser.add_argument("output", type=Path, metavar="OUT.wav", help="OUT.spectrograms.png is drawn beside it")
    modes = "hybrid (default): the simulator, then the CPU if it fails; strict: the simulator alone; cpu: the reference"
    parser.add_argument("--mode", choices=get_args(runtime.Mode), default="hybrid", help=modes)
    given = parser.parse_args()
    denoise(given.source, given.output, given.mode)


if __name__ == "__main__":
    run(main)
