"""Runs one case: checks that the contenders agree, then times them in turn."""

import importlib.util
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import calls, jobs, steps, workloads
from benchmarks.calls import Ready
from benchmarks.cases import JOBS, PLAIN_HEAD, STEPS, Case
from jaxloss.selfcheck.timing import take_turns
from jaxloss.selfcheck.tolerances import TOLERANCES

HAS_TORCH = importlib.util.find_spec("torch") is not None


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


def _entrants(
    case: Case, workload: workloads.Workload, skip: Collection[str]
) -> dict[str, Callable[[], Ready]]:
    entrants = {
        name: lambda name=name: calls.prepare(case, workload, name) for name in workload.contenders
    }
    if case.memory_share is None and case.workload not in JOBS + STEPS:
        entrants["floor"] = lambda: calls.floor(case, workload)
        comparable = case.mode not in ("vmap", "sharded") and jax.default_backend() == "cpu"
        if HAS_TORCH and comparable and "torch" not in skip:
            entrants["torch"] = lambda: calls.in_torch(case, workload, False)
            if not case.mode.startswith("eager"):
                entrants["torch.compile"] = lambda: calls.in_torch(case, workload, True)
    return {name: make for name, make in entrants.items() if not name.startswith(tuple(skip))}


def race(case: Case, rounds: int, skip: Collection[str] = ()) -> Result:
    suite = jobs if case.workload in JOBS else steps if case.workload in STEPS else workloads
    workload = suite.build(case)
    entrants, runs = _entrants(case, workload, skip), case.memory_share is None
    ready, failures = {"jaxloss": entrants.pop("jaxloss")()}, {}
    ours = workload.comparable(ready["jaxloss"].call()) if runs else None
    for name, make in entrants.items():
        try:
            entrant = make()
            compared = runs and name not in ("floor", PLAIN_HEAD)
            distance = _distance(ours, workload.comparable(entrant.call())) if compared else 0.0
        except Exception as error:  # a peer's limits are part of the result
            failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
            continue
        if distance <= TOLERANCES[case.dtype].from_peer:
            ready[name] = entrant
        elif name == "optax":
            raise AssertionError(f"{case}: jaxloss and optax differ by {distance:.2g}")
        else:
            failures[name] = f"differs from jaxloss and optax by {distance:.2g}"
    if runs and PLAIN_HEAD in ready:
        jax.block_until_ready(ready[PLAIN_HEAD].call())  # a first call, as the others have had
    del ours
    seconds = take_turns({name: entrant.call for name, entrant in ready.items()}, rounds * runs)
    scores = {name: Score(seconds[name], *entrant[1:]) for name, entrant in ready.items()}
    jax.clear_caches()
    return Result(case, scores, failures)
