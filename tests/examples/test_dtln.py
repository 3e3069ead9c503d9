"""The streaming denoiser. Its model is a public one, so the test exists only where a folder of those does."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from projects import REPOSITORY

if folder := os.environ.get("NPUSEAL_MODEL_CORPUS"):

    @pytest.mark.slow
    def test_the_bundle_cleans_as_the_float_model_does(project):
        noise = np.random.default_rng(0).normal(0, 0.02, 4000)
        soundfile.write(project / "in.wav", noise, 16_000)
        arguments = [Path(folder, "dtln1.onnx"), "in.wav", "out.wav", "--calibrate", "in.wav"]
        printed = project.run(sys.executable, REPOSITORY / "examples/dtln/dtln.py", *arguments).stdout
        assert float(re.search(r"within (\S+) dB", printed)[1]) > 30
        assert 0 < soundfile.read(project / "out.wav")[0].std() < noise.std() / 2
