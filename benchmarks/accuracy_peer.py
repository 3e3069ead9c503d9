"""PYTHON benchmarks/accuracy_peer.py MODEL FOLDER: AIMET's scores, with 8 bits and one scale for each tensor.

It equalises across layers, and chooses ranges by least error. Its AdaRound takes hours without a GPU, and is left out.
"""

import sys
from pathlib import Path

import aimet_onnx
import numpy as np
import onnx
from aimet_onnx.cross_layer_equalization import equalize_model

model, folder = onnx.load(sys.argv[1]), Path(sys.argv[2])
fitted, scored = (np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("fitted", "scored"))
name, per_tensor = (
    model.graph.input[0].name,
    Path(aimet_onnx.__file__).parent / "common/quantsim_config/default_config.json",
)
equalize_model(model)
simulation = aimet_onnx.QuantizationSimModel(model, quant_scheme="tf_enhanced", config_file=str(per_tensor))
simulation.compute_encodings({name: np.array(each)} for each in fitted)
np.save(folder / "scores.npy", [simulation.session.run(None, {name: np.array(each)})[0].ravel() for each in scored])
