"""The benchmark command's plumbing. No time is asserted."""

import pytest

from benchmarks import cases, race, report, workloads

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


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(workloads.jaxloss, "nll_loss", lambda scores, _: scores.sum())
    with pytest.raises(AssertionError, match="jaxloss and optax differ"):
        race.race(cases.Case("nll_loss", (6, 9), "float32"), rounds=1, skip=["torch"])


def test_a_seed_decides_the_drawn_shapes():
    assert list(cases.drawn(1, 5)) == list(cases.drawn(1, 5)) != list(cases.drawn(2, 5))
