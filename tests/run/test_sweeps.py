"""How many matmuls and how much memory each job takes, and the jobs under transformations."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IGNORED, assert_trees_close, class_ids, head_inputs, teacher_inputs, uniform
from jax.experimental import checkify
from programs import shaped, temporary_bytes, work
from row_losses import focal, policy_inputs, policy_loss, unfused

import jaxloss

ROWS, FEATURES, CLASSES = 48, 8, 64
HIDDEN, HEAD, LABELS = head_inputs((ROWS,), CLASSES, features=FEATURES).values()
SEVERAL, SHARES = class_ids(3, (ROWS, 4), CLASSES), uniform(4, (ROWS, 4))
TEACHER = [*teacher_inputs((ROWS,), CLASSES, features=FEATURES).values()]
BOTH = (0, 1)


def mixed(scores, shares):
    return -(shares * scores.log_prob).sum()


def with_learned_values(hidden, head):
    scale = hidden.mean()
    return jaxloss.linear_row_loss(
        lambda scores, shares: scale * mixed(scores, shares) - scores.entropy,
        *(hidden, head, SEVERAL, hidden[:, :4]),
        weights=jnp.exp(hidden[:, 0]),
        temperature=jnp.exp(hidden[:, 1]),
    )


def mapped(hidden, head):
    loss = jax.vmap(partial(jaxloss.linear_row_loss, focal), (0, None, 0))
    return loss(hidden.reshape(4, -1, FEATURES), head, LABELS.reshape(4, -1)).mean()


def logged_entropy(hidden, head):
    def function(scores, _):
        return -scores.log_prob, scores.entropy

    return jaxloss.linear_row_loss(function, hidden, head, LABELS, has_aux=True)


def half_ignored(hidden, head):
    labels = np.where(np.arange(ROWS)[:, None] % 2, SEVERAL, IGNORED)
    return jaxloss.linear_row_loss(mixed, hidden, head, labels, SHARES, chunk_size=8)


def step(loss, trained=BOTH, **options):
    return jax.value_and_grad(partial(loss, **options), trained)


JOBS = {
    "focal": (3, step(partial(jaxloss.linear_row_loss, focal, labels=LABELS))),
    "frozen head": (2, step(partial(jaxloss.linear_row_loss, focal, labels=LABELS), 0)),
    "learned data, closure, weights and temperatures": (3, step(with_learned_values)),
    "vmap": (3, step(mapped)),
    "logged entropy": (3, jax.value_and_grad(logged_entropy, BOTH, has_aux=True)),
    "half ignored": (1.5, step(half_ignored)),
    "exclude": (3, step(jaxloss.linear_cross_entropy, labels=LABELS, exclude=SEVERAL)),
    "top k": (1, partial(jaxloss.linear_top_k, k=3)),
    "trained top k": (4, step(lambda *x: jaxloss.linear_top_k(*x, 3)[0].sum())),
    "labels and a teacher": (
        4,
        step(lambda *x: jaxloss.linear_distillation_loss(*x, *TEACHER, labels=LABELS)),
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_matmuls(name):
    matmuls, function = JOBS[name]
    found = work("dot_general", function, HIDDEN, HEAD) / (ROWS * FEATURES * CLASSES)
    assert found == pytest.approx(matmuls, abs=0.1)


def test_an_entropy_that_nothing_reads_is_not_computed():
    def reductions(loss):
        return jax.jit(step(loss)).lower(HIDDEN, HEAD).as_text().count("stablehlo.reduce(")

    def of(function):
        return reductions(partial(jaxloss.linear_row_loss, function, labels=LABELS))

    unread = of(lambda scores, _: -scores.log_prob + 0 * scores.logsumexp)
    assert unread < of(lambda scores, _: -scores.log_prob + 0 * scores.entropy)


class TestMemory:
    HEAD = shaped((16_384, 4096), jnp.bfloat16), shaped((4096, 128_256), jnp.bfloat16)
    LABELS = shaped((16_384,), np.int32)

    def test_a_stored_teacher_takes_what_the_plain_head_does(self):
        stored = shaped((16_384, 64), np.int32), shaped((16_384, 64))
        taught = temporary_bytes(step(partial(jaxloss.linear_row_loss, mixed)), *self.HEAD, *stored)
        plain = temporary_bytes(step(jaxloss.linear_cross_entropy), *self.HEAD, self.LABELS)
        assert taught < 1.02 * plain

    def test_top_k_takes_a_tile(self):
        found = temporary_bytes(partial(jaxloss.linear_top_k, k=64), *self.HEAD)
        assert found < 16_384 * 128_256 * 4 / 10

    @pytest.mark.parametrize("rows", [8192, 500], ids=["many rows", "fewer rows than features"])
    def test_no_array_has_the_logits_of_more_rows_than_chunk_size(self, rows):
        operands = shaped((rows, 512), jnp.bfloat16), shaped((512, 1000), jnp.bfloat16)

        def loss(hidden, head, labels):
            options = {"chunk_size": 100}
            total = jaxloss.linear_cross_entropy(hidden, head, labels, **options)
            total += jaxloss.linear_log_probs(hidden, head, labels, **options).sum()
            return total + jaxloss.linear_top_k(hidden, head, 2, **options)[0].sum()

        text = jax.jit(step(loss)).lower(*operands, shaped((rows,), np.int32)).as_text()
        assert {*map(int, re.findall(r"(\d+)x1000x", text))} - {512} <= {1, 100}


def of_top_k(top_k, arrays):
    log_probs, ids = top_k(arrays["hidden"], arrays["head"], 3)
    return (log_probs * arrays["shares"] * ids).mean()


def unfused_top_k(hidden, head, k):
    return jax.lax.top_k(jax.nn.log_softmax(hidden @ head), k)


PAIRS = {
    "row loss": (policy_loss, jaxloss.linear_row_loss, unfused),
    "top k": (of_top_k, jaxloss.linear_top_k, unfused_top_k),
}
TRAINED, FIXED = policy_inputs((3, 4), 13)
SHARED = ("head", "bonus")


def over_first_axis(transform, loss, trained):
    rows = {name: x for name, x in (trained | FIXED).items() if name not in SHARED}
    return transform(lambda own: loss(trained | own))(rows)


def each_with_its_own_bonus(loss, trained):
    return jax.vmap(lambda bonus: loss(trained | FIXED | {"bonus": bonus}))(trained["weights"][0])


TRANSFORMS = {
    "vmap": partial(over_first_axis, jax.vmap),
    "vmap of the closure": each_with_its_own_bonus,
    "checkpointed scan": partial(
        over_first_axis, lambda f: partial(jax.lax.map, jax.checkpoint(f))
    ),
    "vmap around grad": lambda loss, trained: over_first_axis(
        jax.vmap, lambda x: jax.grad(lambda head: loss(x | {"head": head}))(x["head"]), trained
    ),
}


@pytest.mark.parametrize(
    ("job", "transform"),
    [
        *(("row loss", name) for name in TRANSFORMS),
        ("top k", "vmap"),
        ("top k", "checkpointed scan"),
    ],
)
def test_transformations(job, transform):
    def run(function):
        def total(trained):
            return jnp.sin(TRANSFORMS[transform](partial(PAIRS[job][0], function), trained)).sum()

        return jax.jit(total if "grad" in transform else jax.value_and_grad(total))(TRAINED)

    assert_trees_close(*map(run, PAIRS[job][1:]), scale=10)


@pytest.mark.parametrize("job", PAIRS)
def test_an_export_with_symbolic_rows(job):
    loss, ours, plain = PAIRS[job]
    (batch,) = jax.export.symbolic_shape("batch")
    kinds = [
        {
            n: shaped(x.shape if n in SHARED else (batch, *x.shape[1:]), x.dtype)
            for n, x in each.items()
        }
        for each in (TRAINED, FIXED)
    ]

    def step_of(function):
        return jax.jit(jax.value_and_grad(lambda trained, fixed: loss(function, trained | fixed)))

    exported = jax.export.export(step_of(ours))(*kinds)
    assert_trees_close(exported.call(TRAINED, FIXED), step_of(plain)(TRAINED, FIXED), scale=10)


def test_strict_modes_and_checkify_find_nothing():
    def loss(trained):
        options = {"chunk_size": 5, "exclude": np.full((3, 4, 2), -1)}
        total = policy_loss(jaxloss.linear_row_loss, trained | FIXED, **options)
        return total + jaxloss.linear_top_k(trained["hidden"], trained["head"], 2)[0].sum()

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        error, _ = jax.jit(checkify.checkify(jax.grad(loss), checkify.all_checks))(TRAINED)
    assert error.get() is None


def test_a_vmap_over_the_denominator_alone():
    def loss(hidden, denominator):
        return jaxloss.linear_cross_entropy(hidden, HEAD, LABELS, denominator=denominator)

    mapped = jax.grad(lambda hidden: jax.vmap(loss, (None, 0))(hidden, jnp.array([1.0, 2.0])).sum())
    assert_trees_close(jax.jit(mapped)(HIDDEN), jax.jit(jax.grad(loss))(HIDDEN, 1 / 1.5))
