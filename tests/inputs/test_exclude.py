"""`exclude` makes classes absent in one row."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    IGNORED,
    assert_close,
    check,
    class_ids,
    expect,
    head_inputs,
    normal,
    teacher_inputs,
)
from layouts import Place

import jaxloss


def excluding(rows, classes, width=4):
    """With repeated ids, negative ones, and the first and last class. No label is excluded."""
    inputs = head_inputs(rows, classes, ignored=0.2)
    ids = class_ids(5, (*rows, width), classes, ignored=0.2)
    ids = np.concatenate(
        [ids, ids[..., :1], np.broadcast_to(np.int32([0, classes - 1]), (*rows, 2))], -1
    )
    return inputs | {"exclude": np.where(ids == inputs["labels"][..., None], -1, ids)}


def test_an_excluded_class_takes_no_share_of_the_smoothing(each_form):
    inputs = excluding((2, 5), 301, 100) | {"label_smoothing": 0.3, "z_loss": 0.01, "softcap": 4.0}
    check("linear_cross_entropy", **inputs)


def test_student_and_teacher_over_chunks_and_tiles(tiled):
    inputs = excluding((70,), 2305, 100) | teacher_inputs((70,), 2305)
    check("linear_distillation_loss", ["hidden"], chunk_size=32, **inputs)


def test_ids_are_global_over_class_shards():
    Place("shard_map").check("linear_cross_entropy", **excluding((6,), 24))


def test_a_diagonal_far_above_the_rest_costs_no_accuracy():
    views = normal(0, (8, 64))
    views = np.vstack([views, views + normal(1, views.shape, scale=0.5)])
    views /= np.linalg.norm(views, axis=-1, keepdims=True)
    rows = np.arange(16, dtype=np.int32)
    inputs = {"hidden": views, "head": views.T, "labels": (rows + 8) % 16, "exclude": rows[:, None]}
    inputs |= {"temperature": 0.05, "reduction": "none"}
    losses = jaxloss.linear_cross_entropy(**inputs)
    assert losses.max() < 1e-3
    assert_close(losses, expect("linear_cross_entropy", **inputs)[0], scale=0)


def test_an_excluded_label_costs_infinity_and_a_lone_class_nothing():
    inputs = head_inputs((3,), 3) | {"labels": np.int32([0, 1, IGNORED]), "reduction": "none"}
    losses, _ = check("linear_cross_entropy", exclude=np.int32([[0, -1], [0, 2], [1, 1]]), **inputs)
    assert losses.tolist() == [np.inf, 0, 0]


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_an_excluded_class_may_hold_anything(junk):
    inputs = head_inputs() | {"labels": np.int32([0, 1, 2, 3, 5, 6]), "bias": normal(3, 11)}
    inputs["bias"][4] = junk
    check("linear_cross_entropy", exclude=np.full((6, 1), 4, np.int32), **inputs)


def test_statistics_pass_over_excluded_classes():
    inputs = {"hidden": np.ones(1, np.float32), "head": np.float32([[5, 1, 3, 2]]), "labels": 3}
    _, stats = jaxloss.linear_cross_entropy(**inputs, exclude=[0], return_stats=True)
    assert (stats.prediction, stats.rank) == (2, 1)


def test_no_ids_exclude_nothing():
    loss = jaxloss.linear_cross_entropy(**head_inputs(), exclude=np.zeros((6, 0), np.int32))
    assert_close(loss, expect("linear_cross_entropy", **head_inputs())[0])


def test_narrow_and_wide_ids_do_not_wrap(x64):
    inputs = head_inputs((2,), 300) | {"labels": np.int32([0, 1]), "reduction": "none"}
    for ids in (np.uint8([[255], [156]]), np.int64([[5 - 2**32], [-(2**63)]])):
        losses = jaxloss.linear_cross_entropy(**inputs, exclude=jnp.asarray(ids))
        assert_close(losses, expect("linear_cross_entropy", exclude=ids, **inputs)[0])
