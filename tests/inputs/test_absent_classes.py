"""Classes that are masked, -inf or padding."""

import numpy as np
import pytest
from cases import Route
from helpers import assert_close, class_ids, dense_targets, normal, traced_options, uniform

inf, nan = np.inf, np.nan
ROWS, WIDE = 5, 2305
TRACED = traced_options((ROWS,), WIDE)


def assert_no_gradient(gradients, absent):
    for name in gradients.keys() & {"logits", "head", "bias"}:
        np.testing.assert_array_equal(np.asarray(gradients[name])[..., absent], 0, err_msg=name)


@pytest.mark.parametrize("options", [{}, TRACED], ids=["plain", "options"])
def test_whole_tiles_of_minus_infinity_and_of_padding_that_holds_anything(route, options):
    logits = normal(0, (ROWS, WIDE), scale=2.0)
    logits[:, :1100] = -inf
    logits[:, 1200:] = np.resize([nan, inf, 1e30, 0], WIDE - 1200)
    labels = 1100 + class_ids(1, ROWS, 100)
    _, gradients = route.check(logits, labels, also=options, num_classes=1200, **options)
    assert_no_gradient(gradients, np.r_[:1100, 1200:WIDE])


@pytest.mark.parametrize("dense", [False, True])
def test_each_row_smooths_over_its_own_classes(dense, implementation):
    logits, labels = normal(0, (ROWS, WIDE), scale=2.0), class_ids(1, ROWS, WIDE)
    where = uniform(2, logits.shape, 0, 1) < np.float32([0.5, 0.01, 1, 0.9, 0])[:, None]
    where[np.arange(ROWS), labels] = True
    logits[~where] = np.resize([nan, inf, -inf, 50], (~where).sum())
    if dense:
        labels = dense_targets(3, logits.shape) * where
    options = TRACED | {"where": where, "reduction": "none"}
    _, gradients = Route(implementation).check(logits, labels, also=TRACED, **options)
    assert_no_gradient(gradients, ~where)


@pytest.mark.parametrize("shape", [(1, 1, 6), (2, 1, 6), (1, 3, 6), (2, 3, 1)])
def test_where_may_have_axes_of_size_one(shape, implementation):
    where = np.arange(np.prod(shape)).reshape(shape) % 6 != 4
    logits, labels = normal(0, (2, 3, 6)), class_ids(1, (2, 3), 4)
    Route(implementation).check(logits, labels, where=where, reduction="none")


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=["plain", "capped"])
def test_a_label_on_an_absent_class_costs_infinity(route, options):
    logits = np.float32([[-inf, 0, 0], [-inf, 0, 0]])
    loss, gradients = route.run(logits, [0, 1], reduction="none", **options)
    assert_close(loss, [inf, np.log(2)])
    expected = [[-1, 0.5, 0.5], [0, -0.5, 0.5]]
    assert_close(gradients["head" if route.strategy else "logits"], expected)


@pytest.mark.parametrize(
    "absence", [{"where": np.array([[True, True, False]])}, {"num_classes": 2}], ids="".join
)
def test_a_dense_target_on_an_absent_class_costs_infinity(absence):
    loss, gradients = Route().run(np.float32([[0, 0, 7]]), [[0.25, 0.0, 0.75]], **absence)
    assert loss == inf
    assert_close(gradients["logits"], [[0.25, 0.5, -0.75]])


def test_a_row_with_no_class_costs_infinity_unless_it_is_dropped(implementation):
    logits = np.float32([[-inf, -inf], [-inf, -inf], [1, 2]])
    loss, _ = Route(implementation).check(logits, [0, -100, 1], reduction="none")
    assert_close(loss[:2], [inf, 0])


def test_the_lowest_finite_logit_is_a_present_class(route):
    """Masking by a large negative number is common, and must not overflow into NaN."""
    lowest = np.finfo(np.float32).min
    loss, gradients = route.run(
        np.float32([[lowest, 0, 0], [lowest] * 3]), [1, 2], reduction="none"
    )
    assert_close(loss, np.log([2, 3]))
    expected = [[0, -1 / 2, 1 / 2], [1 / 3, 1 / 3, -2 / 3]]
    assert_close(gradients["head" if route.strategy else "logits"], expected)
