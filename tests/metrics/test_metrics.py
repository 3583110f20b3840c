"""Metrics."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import class_ids, logits_inputs, uniform

import jaxloss
from jaxloss import Metrics
from jaxloss.selfcheck import reference

ROWS = (4, 50)
INPUTS = logits_inputs(ROWS, ignored=0.2) | {"weights": uniform(2, ROWS) * (uniform(3, ROWS) > 0.8)}
GROUPS = class_ids(4, ROWS, 5) - 1
MEANS = ["loss", "perplexity", "accuracy", "top_k_accuracy", "label_probability"]


@pytest.fixture(scope="module")
def stats():
    return jaxloss.cross_entropy(**INPUTS, return_stats=True)[1]


def expected_figures(chosen=True, top_k=5, weighted=True):
    rows = reference.row_stats(**INPUTS)
    scored = rows["valid"] & chosen & (rows["weight"] != 0 if weighted else True)

    def mean(values):
        return np.average(values[scored], weights=rows["weight"][scored] if weighted else None)

    return {
        "loss": mean(rows["loss"]),
        "perplexity": np.exp(mean(rows["loss"])),
        "accuracy": mean(rows["rank"] == 0),
        "top_k_accuracy": mean(rows["rank"] < top_k),
        "label_probability": mean(np.exp(rows["log_prob"])),
        "count": scored.sum(),
    }


def assert_figures(metrics, expected):
    figures = metrics.compute()
    assert figures.keys() == expected.keys()
    np.testing.assert_array_equal(figures["count"], expected["count"])
    for name in MEANS:
        assert np.shape(figures[name]) == np.shape(expected[name])
        np.testing.assert_allclose(figures[name], expected[name], rtol=2e-6, err_msg=name)


@pytest.mark.smoke
@pytest.mark.parametrize("options", [{}, {"weighted": False}, {"top_k": 2}, {"top_k": 20}], ids=str)
def test_means_over_valid_rows(stats, options):
    assert_figures(Metrics.from_stats(stats, **options), expected_figures(**options))


@pytest.mark.smoke
@pytest.mark.parametrize("weighted", [True, False])
def test_groups_leave_out_rows_beyond_their_range(stats, weighted):
    metrics = Metrics.from_stats(stats, groups=GROUPS, num_groups=3, weighted=weighted)
    each = [expected_figures(group == GROUPS, weighted=weighted) for group in range(3)]
    assert_figures(metrics, jax.tree.map(lambda *figures: np.stack(figures), *each))


def test_an_empty_group_gives_nan_and_a_count_of_zero(stats):
    metrics = Metrics.from_stats(stats, groups=np.zeros(ROWS, int), num_groups=2)
    expected = {name: [value, np.nan] for name, value in expected_figures().items()}
    assert_figures(metrics, expected | {"count": [expected["count"][0], 0]})
    assert_figures(Metrics.empty(), dict.fromkeys(MEANS, np.nan) | {"count": 0})


def test_nan_stays_within_the_rows_and_the_group_that_have_it():
    logits = np.float32([[np.nan, 0], [np.nan, 0], [np.nan, 0], [0, 0]])
    options = {"weights": np.float32([1, 0, 1, 1]), "return_stats": True}
    _, stats = jaxloss.cross_entropy(logits, np.array([-100, 0, 0, 0]), **options)
    figures = Metrics.from_stats(stats, groups=np.array([0, 0, 1, 0]), num_groups=2).compute()
    np.testing.assert_allclose(figures["loss"], [np.log(2), np.nan], rtol=1e-6)


def test_an_infinite_loss_stays_infinite_when_merged():
    _, stats = jaxloss.cross_entropy(np.float32([-np.inf, 0]), 0, return_stats=True)
    step = Metrics.from_stats(stats)
    assert Metrics.empty().merge(step).merge(step).compute()["loss"] == np.inf


@pytest.mark.smoke
def test_merging_in_a_scan_carry_equals_one_pass(stats):
    def add(total, batch):
        return total.merge(Metrics.from_stats(batch, top_k=3)), None

    total, _ = jax.jit(lambda stats: jax.lax.scan(add, Metrics.empty(), stats))(stats)
    chex.assert_trees_all_equal_shapes_and_dtypes(total, Metrics.empty())
    assert_figures(total, expected_figures(top_k=3))


def test_different_top_k_make_only_that_figure_nan(stats):
    two, three = (Metrics.from_stats(stats, top_k=k) for k in (2, 3))
    assert_figures(two.merge(Metrics.empty()), expected_figures(top_k=2))
    expected = expected_figures()
    expected |= {"top_k_accuracy": np.nan, "count": 3 * expected["count"]}
    assert_figures(two.merge(three).merge(three), expected)


@pytest.mark.smoke
def test_counts_are_exact_and_sums_do_not_drift_over_trillions_of_rows(stats):
    """A total of over 2**32 rows takes 100,000 steps, each far below float32's resolution of it."""
    step = Metrics.from_stats(stats)
    doubled = jax.lax.fori_loop(0, 34, lambda _, total: total.merge(total), step)
    total = jax.lax.fori_loop(0, 100_000, lambda _, total: total.merge(step), doubled)
    expected = expected_figures()
    assert_figures(total, expected | {"count": int(expected["count"]) * (2**34 + 100_000)})


def test_a_million_steps_do_not_drift(stats):
    step = Metrics.from_stats(stats)
    total = jax.lax.fori_loop(0, 10**6, lambda _, total: total.merge(step), Metrics.empty())
    expected = expected_figures()
    assert_figures(total, expected | {"count": expected["count"] * 10**6})


def test_one_step_of_more_rows_than_float32_counts(stats):
    rows = 2**24 + 1
    first = jax.tree.map(lambda leaf: leaf[stats.valid & (stats.weight > 0)][0], stats)
    repeat = jax.jit(lambda row: Metrics.from_stats(jax.tree.map(lambda x: jnp.full(rows, x), row)))
    assert_figures(repeat(first), Metrics.from_stats(first).compute() | {"count": rows})


def test_str_shows_the_figures_of_every_group(stats):
    text = str(Metrics.from_stats(stats, groups=GROUPS, num_groups=2))
    assert "accuracy" in text
    for group in range(2):
        figures = expected_figures(group == GROUPS)
        assert str(figures["count"]) in text
        assert f"{figures['loss']:.6f}"[:4] in text


def _through_savez(metrics, template, folder):
    np.savez(folder / "metrics.npz", *jax.tree.leaves(metrics))
    with np.load(folder / "metrics.npz") as saved:
        return jax.tree.unflatten(jax.tree.structure(template), list(saved.values()))


def _through_orbax(metrics, template, folder):
    orbax = pytest.importorskip("orbax.checkpoint")
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "step", {"metrics": metrics})
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "step", {"metrics": template})["metrics"]


@pytest.mark.parametrize("round_trip", [_through_savez, _through_orbax])
def test_a_checkpoint_restores_it_whole(stats, round_trip, tmp_path):
    metrics = Metrics.from_stats(stats, top_k=2, groups=GROUPS, num_groups=3)
    restored = round_trip(metrics, Metrics.empty(num_groups=3), tmp_path)
    assert_figures(restored.merge(metrics), metrics.merge(metrics).compute())
    assert str(restored) == str(metrics)


@pytest.mark.parametrize(
    ("argument", "options"),
    [
        ("top_k", {"top_k": 0}),
        ("num_groups", {"groups": GROUPS}),
        ("groups", {"num_groups": 3}),
        ("groups", {"groups": GROUPS[0], "num_groups": 3}),
        ("groups", {"groups": np.float32(GROUPS), "num_groups": 3}),
    ],
)
def test_a_wrong_call_names_the_argument(stats, argument, options):
    with pytest.raises((ValueError, TypeError), match=argument):
        Metrics.from_stats(stats, **options)


def test_different_numbers_of_groups_do_not_merge():
    with pytest.raises(ValueError, match="groups"):
        Metrics.empty().merge(Metrics.empty(num_groups=3))


@pytest.mark.smoke
@pytest.mark.parametrize(("weight", "weighted"), [(1, True), (0, False)])
@pytest.mark.parametrize("dense", [False, True])
def test_an_invalid_label_makes_the_means_of_its_group_nan(dense, weight, weighted):
    labels = jnp.eye(5).at[4, 0].set(-2) if dense else jnp.arange(1, 6)
    weights = np.float32([1, 1, 1, 1, weight])
    _, stats = jaxloss.cross_entropy(jnp.zeros((5, 5)), labels, weights=weights, return_stats=True)
    options = {"groups": np.arange(5) // 3, "num_groups": 2}
    figures = Metrics.from_stats(stats, weighted=weighted, **options).compute()
    for name in MEANS:
        np.testing.assert_array_equal(np.isnan(figures[name]), [False, True], name)
    assert figures["count"].tolist() == [3, 2]
    assert np.isnan(Metrics.from_stats(stats).compute()["accuracy"]) == bool(weight)


def test_an_invalid_option_leaves_no_plausible_figure():
    _, stats = jaxloss.cross_entropy(**INPUTS, temperature=jnp.float32(-1), return_stats=True)
    assert np.isnan([Metrics.from_stats(stats).compute()[name] for name in MEANS]).all()


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "stack",
    [jax.vmap, jax.pmap, lambda f: lambda x: jax.lax.map(f, x)],
    ids=["vmap", "pmap", "scan"],
)
def test_stacked_metrics_give_a_figure_each(stats, stack, grouped):
    options = {"groups": np.arange(ROWS[1]) % 2, "num_groups": 2} if grouped else {}
    stacked = stack(lambda stats: Metrics.from_stats(stats, **options))(stats)
    each = [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(ROWS[0])]
    expected = jax.tree.map(lambda *x: np.stack(x), *(metrics.compute() for metrics in each))
    assert_figures(stacked, expected)
    assert_figures(stacked.merge(stacked), expected | {"count": 2 * expected["count"]})
    assert str(stacked).splitlines()[-1].endswith(str(each[-1]).splitlines()[-1])
    assert len(str(stacked).splitlines()) == expected["count"].size
    with pytest.raises(ValueError, match="stacked"):
        stacked.merge(each[0])
