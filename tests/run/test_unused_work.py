"""Results that nobody reads, and rows that do not count, cost nothing."""

from functools import partial

import jax
import numpy as np
import pytest
from helpers import IGNORED, head_inputs, logits_inputs, teacher_inputs, uniform
from programs import work, work_meter

import jaxloss

ROWS, FEATURES, CLASSES = 64, 32, 2048
HIDDEN, HEAD, LABELS = head_inputs((ROWS,), CLASSES, features=FEATURES).values()
LOGITS = logits_inputs((ROWS,), CLASSES)["logits"]


def summed(function, wrt, **options):
    """The sum of all that `function` returns, with its gradients if `wrt` names any."""

    def total(*arguments):
        return sum(leaf.sum() for leaf in jax.tree.leaves(function(*arguments, **options)))

    return jax.value_and_grad(total, wrt) if wrt else total


def matmuls(function, *arguments):
    """The work done, in units of one product of the hidden states and the head."""
    return round(work("dot_general", function, HIDDEN, HEAD, *arguments) / (ROWS * HEAD.size), 1)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("wrt", "options", "most"),
    [
        ((), {"strategy": "speed"}, 1),
        ((), {"reduction": "none"}, 1),
        ((0, 1), {"strategy": "speed"}, 3),
        ((0, 1), {"strategy": "memory"}, 4),
        ((0, 1), {"reduction": "none"}, 4),
        ((0,), {}, 2),
        ((0,), {"reduction": "none"}, 2),
        ((1,), {"strategy": "speed"}, 2),
    ],
    ids=str,
)
def test_matmuls_of_the_head(wrt, options, most):
    assert (
        1 + len(wrt)
        <= matmuls(summed(jaxloss.linear_cross_entropy, wrt, **options), LABELS)
        <= most
    )


@pytest.mark.parametrize(("wrt", "expected"), [((), 1), ((0,), 2), ((0, 1), 4)], ids=str)
def test_matmuls_of_log_probs(wrt, expected):
    assert matmuls(summed(jaxloss.linear_log_probs, wrt), LABELS) == expected


@pytest.mark.parametrize(("wrt", "expected"), [((), 2), ((0,), 3), ((0, 1), 4)], ids=str)
def test_matmuls_of_distillation(wrt, expected):
    teacher = teacher_inputs((ROWS,), CLASSES, features=FEATURES).values()
    loss = summed(jaxloss.linear_distillation_loss, wrt, strategy="speed")
    assert matmuls(loss, *teacher) == expected


def test_a_gradient_that_is_asked_for_but_not_read_is_not_computed():
    both = summed(jaxloss.linear_cross_entropy, (0, 1), strategy="speed")
    assert matmuls(lambda *arguments: both(*arguments)[1][0], LABELS) == 2


def test_a_value_alone_takes_one_exponential_per_logit():
    assert 1 <= work("exp", jaxloss.cross_entropy, LOGITS, LABELS) / LOGITS.size < 1.5


@pytest.mark.parametrize("differentiate", [False, True])
@pytest.mark.parametrize(
    ("function", "inputs"),
    [(jaxloss.cross_entropy, (LOGITS,)), (jaxloss.linear_cross_entropy, (HIDDEN, HEAD))],
    ids=["logits", "head"],
)
def test_unread_statistics_cost_nothing(function, inputs, differentiate):
    def cost(loss):
        program = summed(loss, tuple(range(len(inputs))) if differentiate else ())
        return jax.jit(program).lower(*inputs, LABELS).compile().cost_analysis()

    plain, unread = (
        cost(function),
        cost(lambda *arguments: function(*arguments, return_stats=True)[0]),
    )
    for measure in ("flops", "transcendentals", "bytes accessed"):
        assert unread[measure] <= 1.02 * plain[measure], measure


class TestSkippedRows:
    ROWS = 16_384
    HIDDEN, HEAD, LABELS = head_inputs((ROWS,), 256, features=8).values()

    def assert_work_follows_the_counted_rows(self, function, marks, dropped_mark):
        measure = partial(
            work_meter("dot_general", function, self.HIDDEN, self.HEAD, marks),
            self.HIDDEN,
            self.HEAD,
        )
        everything = measure(marks)
        assert everything >= self.ROWS * self.HEAD.size
        for share in (0.5, 0.2, 0.0):
            scattered = uniform(0, self.ROWS, 0, 1) < share
            done = measure(np.where(scattered, marks, dropped_mark).astype(marks.dtype))
            # The last chunk of rows may be partly empty.
            assert done / everything <= share + 0.07 * (share > 0)

    @pytest.mark.parametrize(
        ("wrt", "options"),
        [
            ((), {}),
            ((0, 1), {"strategy": "speed"}),
            ((0, 1), {"strategy": "memory"}),
            ((0,), {"reduction": "none"}),
        ],
        ids=str,
    )
    def test_ignored_rows(self, wrt, options):
        loss = summed(jaxloss.linear_cross_entropy, wrt, **options)
        self.assert_work_follows_the_counted_rows(loss, self.LABELS, IGNORED)

    def test_ignored_rows_of_log_probs(self):
        both = summed(jaxloss.linear_log_probs, (0, 1), return_entropy=True)
        self.assert_work_follows_the_counted_rows(both, self.LABELS, IGNORED)

    @pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_distillation_loss"])
    def test_rows_of_weight_zero(self, name):
        targets = [self.LABELS]
        if name == "linear_distillation_loss":
            targets = teacher_inputs((self.ROWS,), 256).values()

        def loss(hidden, head, weights):
            return getattr(jaxloss, name)(hidden, head, *targets, weights=weights)

        self.assert_work_follows_the_counted_rows(summed(loss, (0, 1)), uniform(1, self.ROWS), 0)


def test_the_meter_counts_loop_trips_and_taken_branches_but_not_dead_code():
    def program(x, taken):
        def step(x, taken):
            return jax.lax.cond(taken, lambda: (x @ x, x @ x.T), lambda: (x, x))

        return jax.lax.scan(step, x, taken)[0]

    taken = np.array([True, False, True, True, False])
    assert work("dot_general", program, np.eye(4, dtype=np.float32), taken) == 3 * 4**3
