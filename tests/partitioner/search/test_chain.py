"""A frontier keeps just its undominated points, and loses little time when it is thinned."""

import numpy as np
import pytest

from recut.partitioner.search.chain import _spread, _undominated


@pytest.mark.parametrize("count", [1, 40, 600])
def test_undominated_points_by_brute_force(count):
    peaks, noise = np.random.default_rng(count).integers(0, 30, (2, count))
    times = noise - peaks
    points = set(zip(peaks, times, strict=True))
    best = sorted(it for it in points if not any(p <= it[0] and t <= it[1] for p, t in points - {it}))
    assert [(peaks[at], times[at]) for at in _undominated(peaks, times)] == best


def test_thinning_keeps_both_ends_and_a_lower_point_of_like_time_for_every_other():
    times = 10**9 // np.arange(1, 2001)  # steep at the tight end
    kept = _spread(times, 51)
    assert len(kept) <= 51 and (kept[0], kept[-1]) == (0, 1999)
    lower = kept[np.searchsorted(kept, np.arange(2000), side="right") - 1]
    assert max(times[lower] - times) <= 10**9 // 50
