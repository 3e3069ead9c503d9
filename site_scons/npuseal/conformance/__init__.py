"""The chain of proof from the user's file to the NBG. Every verdict on a value is given here.

    the user's file ─1─► graph ─2─► quantised graph ─3─► the chip's reference ─4─► NBG

1. `translation`: each operator computes what the file's own runtime does, which `original` runs.
2. `quantisation`: no output is lost on the way, as `fidelity` measures.
3. `rounding`: each of the chip's results is within its bound of the ideal one.
4. `qualification`: the NBG gives what the chip's reference does, and `runs` holds later runs to the same.

Each gives one of the four `results`, and `links` reads them all from a bundle.
"""
