"""Batching the inputs of a program."""

import jax
import numpy as np


def stack(trees, dtype=np.float64):
    return jax.tree.map(lambda *leaves: np.stack(leaves).astype(dtype), *trees)
