"""One way to tune a learning rate, so that every method gets the same care."""

import functools
import math
from collections.abc import Callable

_MOST_MOVES = 9


def rate_at(place: int) -> float:
    """Rates lie three to a decade."""
    return float(f"{10 ** (place / 3):.2g}")


def tune(loss_at: Callable[[float], float], usual: float) -> int:
    """Walks from the usual rate to the place of one that beats both its neighbours."""

    @functools.cache
    def loss(place: int) -> float:
        value = loss_at(rate_at(place))
        return math.inf if math.isnan(value) else value

    place = round(3 * math.log10(usual))
    for _ in range(_MOST_MOVES):
        # In a tie of diverged runs the lowest rate wins, so the walk goes down.
        best = min((place - 1, place, place + 1), key=loss)
        if best == place:
            break
        place = best
    return place
