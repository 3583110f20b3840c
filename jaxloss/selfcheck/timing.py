"""The timer of the self-check, the benchmarks and the examples."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

SHORTEST_TURN, LONG_CALL, FREEING = 0.02, 0.5, 0.25  # seconds

Wait = Callable[[Any], Any]


def _seconds_each(call: Callable[[], Any], wait: Wait, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    wait(result := call())
    seconds = time.perf_counter() - start
    del result  # only now, since freeing it is no part of the call
    return seconds / count


def _turn(call: Callable[[], Any], wait: Wait, queued: bool) -> float:
    """XLA frees a call's memory while the next one runs, which must not slow another contender."""
    if (first := _seconds_each(call, wait, 1)) > LONG_CALL:
        time.sleep(FREEING)
        return first
    count = math.ceil(SHORTEST_TURN / first) if queued else 1
    times: list[float] = []
    end = time.perf_counter() + SHORTEST_TURN
    while not times or time.perf_counter() < end:
        times.append(_seconds_each(call, wait, count))
    return statistics.median(times)


def take_turns(
    calls: Mapping[str, Callable[[], Any]], rounds: int, synchronize: Wait | None = None
) -> dict[str, list[float]]:
    """The seconds that each call took in each round. Turns spread any other load evenly.

    On an accelerator calls are queued, which hides the cost of dispatch. `synchronize` waits for
    one that is not JAX's.
    """
    queued = synchronize is not None or jax.default_backend() != "cpu"
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            seconds[name].append(_turn(call, synchronize or jax.block_until_ready, queued))
    return seconds


def milliseconds(
    calls: Mapping[str, Callable[[], Any]], rounds: int = 5, synchronize: Wait | None = None
) -> dict[str, float]:
    """The median of `take_turns`."""
    seconds = take_turns(calls, rounds, synchronize)
    return {name: 1e3 * statistics.median(each) for name, each in seconds.items()}
