"""Functions of one element."""

import math

import numpy as np

from npuseal.graph.model import Array
from npuseal.graph.ops.base import Operation
from npuseal.graph.plan import Kernel


class Erf(Operation):
    """The error function."""

    kernels = (Kernel("Erf", "erf.h"),)

    def evaluate(self, *inputs: Array) -> Array:
        values, places = np.unique(inputs[0], return_inverse=True)
        return np.array([math.erf(value) for value in values])[places].reshape(inputs[0].shape)
