"""Exploration noise that is correlated in time (Hollenstein et al. 2024, arXiv 2312.11091)."""

import numpy as np

from surefoot.core.arrays import Array


def coloured(white: Array, exponent: float) -> Array:
    """Filter standard normal noise (T, ...) along time, so its power falls as 1 / f^exponent.

    Each entry is still standard normal. The mean of a series has the power of its lowest frequency.
    """
    steps = len(white)
    frequencies = np.maximum(np.abs(np.fft.fftfreq(steps)), 1 / steps)
    power = frequencies**-exponent
    gains = np.sqrt(power / power.mean())[: steps // 2 + 1].reshape(-1, *[1] * (white.ndim - 1))
    return np.fft.irfft(np.fft.rfft(white.astype(np.float64), axis=0) * gains, steps, axis=0)
