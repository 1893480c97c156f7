"""Times calls that run on the device."""

import statistics
import timeit
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

_ROUNDS = 3
_SETTLING_SECONDS = 0.1  # for a GPU to reach the clock that its power limit allows this call, and not the last one
_ROUND_SECONDS = 0.15
_LONG_CALL_SECONDS = 2


class Call(NamedTuple):
    start: Callable[[], Any]
    wait: Callable[[Any], object] = jax.block_until_ready

    def seconds(self, times: int) -> float:
        def repeat() -> None:
            for _ in range(times - 1):
                self.start()
            self.wait(self.start())

        return timeit.timeit(repeat, number=1) / times


def milliseconds[Name](calls: Mapping[Name, Call]) -> dict[Name, float]:
    """The median of a few rounds, in which the calls take turns. They must have been compiled already."""
    first = {name: call.seconds(1) for name, call in calls.items()}
    rounds: dict[Name, list[float]] = {name: [] for name in calls}
    for name in list(calls) * _ROUNDS:
        if first[name] < _LONG_CALL_SECONDS:
            if settling_calls := round(_SETTLING_SECONDS / first[name]):
                calls[name].seconds(settling_calls)
            rounds[name].append(calls[name].seconds(max(1, round(_ROUND_SECONDS / first[name]))))
    return {name: 1e3 * statistics.median(rounds[name] or [first[name]]) for name in calls}
