"""Runs one case: checks that the contenders agree, then times them in turn."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import calls, workloads
from benchmarks.calls import Ready
from benchmarks.cases import Case

HAS_TORCH = importlib.util.find_spec("torch") is not None
# Of the distance from jaxloss's results to a peer's, relative to their size. Peers that round
# every step to bfloat16 need this much.
AGREEMENT = {"float32": 2e-3, "bfloat16": 0.1}
SHORTEST_TURN, LONG_CALL, FREEING = 0.02, 0.5, 0.25  # seconds


class Score(NamedTuple):
    seconds: list[float]  # one per round
    temporary_bytes: int | None
    compile_seconds: float | None


class Result(NamedTuple):
    case: Case
    scores: dict[str, Score]
    failures: dict[str, str]  # peers that could not run the case, or disagreed


def _distance(ours: Any, theirs: Any) -> float:
    def as_array(x: Any) -> np.ndarray:
        return x.detach().float().numpy() if hasattr(x, "detach") else np.asarray(x, np.float32)

    pairs = zip(*(map(as_array, jax.tree.leaves(x)) for x in (ours, theirs)), strict=True)
    # Scalars are losses and accuracies, whose scale is 1 even when they are 0.
    distances = [np.linalg.norm(a - b) / max(np.linalg.norm(a), a.ndim == 0) for a, b in pairs]
    return float(np.max(distances))


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    del result
    return seconds


def _turn(call: Callable[[], Any]) -> float:
    """XLA frees a call's memory while the next one runs, which must not slow another contender."""
    if (first := _timed(call)) > LONG_CALL:
        time.sleep(FREEING)
        return first
    times, end = [], time.perf_counter() + SHORTEST_TURN
    while not times or time.perf_counter() < end:
        times.append(_timed(call))
    return statistics.median(times)


def _entrants(case: Case, skip: Collection[str]) -> dict[str, Callable[[], Ready]]:
    workload = workloads.build(case)
    entrants = {
        name: lambda name=name: calls.prepare(case, workload, name) for name in workload.contenders
    }
    if case.memory_share is None:
        entrants["floor"] = lambda: calls.floor(case, workload)
        comparable = case.mode not in ("vmap", "sharded") and jax.default_backend() == "cpu"
        if HAS_TORCH and comparable and "torch" not in skip:
            from benchmarks import torch_peer

            entrants["torch"] = lambda: torch_peer.prepare(case, workload, False)
            if not case.mode.startswith("eager"):
                entrants["torch.compile"] = lambda: torch_peer.prepare(case, workload, True)
    return {name: make for name, make in entrants.items() if not name.startswith(tuple(skip))}


def race(case: Case, rounds: int, skip: Collection[str] = ()) -> Result:
    entrants, runs = _entrants(case, skip), case.memory_share is None
    ready, failures = {"jaxloss": entrants.pop("jaxloss")()}, {}
    ours = ready["jaxloss"].call() if runs else None
    for name, make in entrants.items():
        try:
            entrant = make()
            distance = _distance(ours, entrant.call()) if runs and name != "floor" else 0.0
        except Exception as error:  # a peer's limits are part of the result
            failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
            continue
        if distance <= AGREEMENT[case.dtype]:
            ready[name] = entrant
        elif name == "optax":
            raise AssertionError(f"{case}: jaxloss and optax differ by {distance:.2g}")
        else:
            failures[name] = f"differs from jaxloss and optax by {distance:.2g}"
    del ours
    scores = {name: Score([], *entrant[1:]) for name, entrant in ready.items()}
    for _ in range(rounds * runs):
        for name, entrant in ready.items():
            scores[name].seconds.append(_turn(entrant.call))
    jax.clear_caches()
    return Result(case, scores, failures)
