"""95 % intervals for an error rate."""

import numpy as np

RESAMPLES = 2000


def t_interval(errors: np.ndarray) -> tuple[float, float]:
    """Student's interval for the mean of independent runs, cut to [0, 1]."""
    from scipy.special import stdtrit

    half = stdtrit(len(errors) - 1, 0.975) * errors.std(ddof=1) / np.sqrt(len(errors))
    return max(0.0, errors.mean() - half), min(1.0, errors.mean() + half)


def bootstrap_interval(wrong: np.ndarray, seen: np.ndarray) -> tuple[float, float]:
    """Percentile interval for sum(wrong) / sum(seen), resampling whole groups.

    A group holds all the corrupted versions of its images. An image that is hard in one domain
    tends to be hard in the rest, so resampling single predictions would claim too much.
    """
    picks = np.random.RandomState(0).randint(len(seen), size=(RESAMPLES, len(seen)))
    low, high = np.quantile(wrong[picks].sum(1) / seen[picks].sum(1), [0.025, 0.975])
    return float(low), float(high)
