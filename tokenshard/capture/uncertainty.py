"""The error of a mean over positions that come in windows."""

import numpy as np


def window_stderr(sums: np.ndarray, counts: np.ndarray) -> float | None:
    """The standard error of `sums.sum() / counts.sum()`, given each window's sum and count.

    Positions in a window share their context and subject, so they are correlated, and only whole
    windows count as independent samples. This is the cluster-robust estimate, which weighs a
    short window by its length. It is None for fewer than two windows.
    """
    if (windows := np.count_nonzero(counts)) < 2:
        return None
    residuals = sums - counts * (sums.sum() / counts.sum())
    return float(np.sqrt((residuals**2).sum() * windows / (windows - 1)) / counts.sum())
