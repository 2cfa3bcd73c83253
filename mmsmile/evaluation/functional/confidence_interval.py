"""Sample means with 95% confidence intervals."""

from collections.abc import Iterable
from math import sqrt
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

# With two runs, the interval is 12.7 times as wide as the distance between them.
MIN_RUNS_FOR_INTERVAL = 3
PERCENTAGE_BOUNDS = (0.0, 100.0)


class Estimate(NamedTuple):
    """A sample mean with its 95% confidence interval, by Student's t-distribution.

    Attributes:
        mean: The sample mean.
        half_width: The interval is `mean` ± `half_width`. None if there is no interval.
        sample_count: The number of values.
        extremes: The minimum and the maximum, or None for a single value.
    """

    mean: float
    half_width: float | None
    sample_count: int
    extremes: tuple[float, float] | None = None


def estimate_mean(values: Iterable[float | None]) -> Estimate | None:
    """Estimate a mean and its confidence interval.

    Args:
        values: Independent samples. None entries are skipped.

    Returns:
        The estimate, without an interval for a single sample, or None if there is no sample.
    """
    samples = [value for value in values if value is not None]
    sample_count = len(samples)
    if sample_count == 0:
        return None
    if sample_count == 1:
        return Estimate(fmean(samples), None, sample_count)
    half_width = float(stdtrit(sample_count - 1, 0.975)) * stdev(samples) / sqrt(sample_count)
    return Estimate(fmean(samples), half_width, sample_count, (min(samples), max(samples)))


def estimate_mean_over_runs(
    values: Iterable[float | None], bounds: tuple[float, float] = PERCENTAGE_BOUNDS
) -> Estimate | None:
    """Estimate a mean, omitting a confidence interval that would be meaningless.

    Args:
        values: One value per run. None entries are skipped.
        bounds: The minimum and the maximum that the quantity can take.

    Returns:
        The result of `estimate_mean`. Its `half_width` is None if there are fewer than
        `MIN_RUNS_FOR_INTERVAL` values, or if the interval exceeds `bounds`.
    """
    estimate = estimate_mean(values)
    if estimate is None or estimate.half_width is None:
        return estimate
    lower, upper = bounds
    is_within_bounds = lower + estimate.half_width <= estimate.mean <= upper - estimate.half_width
    if estimate.sample_count >= MIN_RUNS_FOR_INTERVAL and is_within_bounds:
        return estimate
    return estimate._replace(half_width=None)
