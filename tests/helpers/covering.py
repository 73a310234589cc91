"""Fewer cases than the full product of a test's parameters, where those act on separate code.

A test marked `@pytest.mark.covering(times)` runs with each value of each parameter at least `times`
times, beside different values of the others. `pytest --all-cases` runs the full product.
"""

from collections import Counter
from itertools import groupby


def left_out(items):
    """Those of pytest's items that their test's `covering` mark does not need."""
    marked = [item for item in items if item.get_closest_marker("covering")]
    marked.sort(key=_test_of)
    for _, group in groupby(marked, key=_test_of):
        group = list(group)
        (times,) = group[0].get_closest_marker("covering").args
        cases = [[(name, id(value)) for name, value in i.callspec.params.items()] for i in group]
        kept = covering(cases, times)
        yield from (item for place, item in enumerate(group) if place not in kept)


def covering(cases, times):
    """The places of a few cases, among which each of their values occurs `times` times."""
    used = Counter()
    kept = set()

    def worth(place):
        counts = [used[value] for value in cases[place]]
        return sum(count < times for count in counts), -sum(counts)

    while len(kept) < len(cases):
        best = max((place for place in range(len(cases)) if place not in kept), key=worth)
        if not worth(best)[0]:
            break
        kept.add(best)
        used.update(cases[best])
    return kept


def _test_of(item):
    return item.nodeid.partition("[")[0]
