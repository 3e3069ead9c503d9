"""./run python graphs/make_weights.py: write the shipped graphs' weights. They are seeded noise, not trained."""

from pathlib import Path

import numpy as np

# By file: the shape, the type, and the lowest and highest code.
WEIGHTS = {
    "fixed_conv/filters": ((16, 8, 3, 3), "uint8", 96, 160),
    "fixed_conv/bias": ((16,), "int32", -2000, 2000),
    "affine_erf/slope": ((481,), "uint8", 16, 64),
    "affine_erf/bias": ((481,), "uint8", 96, 160),
    "mask_estimator/conv0": ((4, 3, 5), "uint8", 98, 158),
    "mask_estimator/conv0_bias": ((4,), "int32", -2000, 2000),
    "mask_estimator/conv1": ((4, 4, 5), "uint8", 98, 158),
    "mask_estimator/conv1_bias": ((4,), "int32", -2000, 2000),
    "mask_estimator/gru_input": ((48, 64), "uint8", 120, 136),
    "mask_estimator/gru_input_bias": ((48,), "int32", -2000, 2000),
    "mask_estimator/gru_state": ((48, 16), "uint8", 98, 158),
    "mask_estimator/gru_state_bias": ((48,), "int32", -2000, 2000),
    "mask_estimator/dense": ((64, 16), "uint8", 68, 188),
    "mask_estimator/dense_bias": ((64,), "int32", -8000, 8000),
}

if __name__ == "__main__":
    for seed, (name, (shape, dtype, low, high)) in enumerate(WEIGHTS.items()):
        codes = np.random.default_rng(seed).integers(low, high, shape, endpoint=True).astype(dtype)
        np.save(Path(__file__).parent / f"{name}.npy", codes)
