"""The benchmark command's plumbing. No time is asserted."""

import jax
import jax.numpy as jnp
import pytest

import jaxloss
from benchmarks import cases, race, report, times, workloads

TINY = [
    *(cases.Case(name, (6, 9), "float32") for name in cases.ROW_WORKLOADS),
    *(cases.Case(name, (6, 4, 9), "float32") for name in cases.HEAD_WORKLOADS),
]


def test_every_workload_agrees_with_optax_and_is_reported(tmp_path):
    results = [race.race(case, rounds=1, skip=["torch", "tokamax", "floor"]) for case in TINY]
    assert not any(result.failures for result in results)
    for result in results:
        assert report.line(result).count("|") == len(report.COLUMNS) + 1
    assert f"over {len(TINY)} cases" in report.summary(results)
    report.plot(results, tmp_path / "plot.png", "")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def shrunk(case, dtype):
    return case._replace(shape=(6, 4, 9)[-len(case.shape) :], dtype=dtype, k=case.k and 3)


def test_every_job_agrees_with_optax_and_is_reported():
    # Float32 shows the smallest disagreement, but leaves master weights nothing to cast.
    tiny = {
        case.workload: shrunk(case, "bfloat16" if case.workload == "master_weights" else "float32")
        for case in cases.jobs()
        if not case.memory_share
    }
    assert set(tiny) == set(cases.JOBS)
    results = {job: race.race(case, rounds=1, skip=["tokamax"]) for job, case in tiny.items()}
    assert not any(result.failures for result in results.values())
    assert "the speed of the plain head: m" in report.line(results["stored_teacher"])
    assert report.fastest_jax_peer(results["stored_teacher"]) == "optax"
    assert f"over {len(tiny) - 1} jobs" in report.summary(list(results.values()))


def test_a_stored_teacher_takes_the_memory_of_the_plain_head():
    (case,) = (case for case in cases.jobs() if case.memory_share)
    result = race.race(case, rounds=1, skip=["tokamax", "optax, rounded"])
    assert "the memory of the plain head: met" in report.line(result)


def test_wrong_top_k_ids_are_not_timed(monkeypatch):
    right = workloads.jaxloss.linear_top_k

    def reversed_ids(*arrays, k):
        log_probs, ids = right(*arrays, k)
        return log_probs, ids[:, ::-1]

    monkeypatch.setattr(workloads.jaxloss, "linear_top_k", reversed_ids)
    with pytest.raises(AssertionError, match="jaxloss and optax differ"):
        race.race(cases.Case("top_k", (6, 4, 9), "float32", "value", k=3), rounds=1)


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(workloads.jaxloss, "nll_loss", lambda scores, _: scores.sum())
    with pytest.raises(AssertionError, match="jaxloss and optax differ"):
        race.race(cases.Case("nll_loss", (6, 9), "float32"), rounds=1, skip=["torch"])


def test_a_seed_decides_the_drawn_shapes():
    assert list(cases.drawn(1, 5)) == list(cases.drawn(1, 5)) != list(cases.drawn(2, 5))


def test_every_whole_step_agrees_with_optax():
    tiny = [cases.Case(name, (6, 4, 9), "float32") for name in cases.STEPS]
    results = [race.race(case, rounds=1, skip=["torch", "tokamax", "floor"]) for case in tiny]
    assert not any(result.failures for result in results)
    assert f"over {len(tiny)} " in report.summary(results)


def test_the_times_command_checks_the_programs_that_it_races():
    logits = lambda: [jnp.arange(12.0).reshape(3, 4)]  # noqa: E731
    functions = {"own": jaxloss.log_softmax, "same": jax.nn.log_softmax, "other": jax.nn.softmax}
    ((_, _, _, others),) = times.run([times.race_of("tiny", logits, functions, 1)], rounds=1)
    assert "other DIFFERS" in others
    assert "same DIFFERS" not in others
