"""Seeded random vectors."""

import numpy as np


def noise(size, seed=0):
    return np.random.RandomState(seed).standard_normal(size).astype(np.float32)
