"""Row functions, and `linear_row_loss` written out with whole logits."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import IGNORED, class_ids, head_inputs, uniform

import jaxloss


def focal(scores, _):
    return -(jnp.expm1(scores.log_prob) ** 2) * scores.log_prob


def unfused(function, hidden, head, labels, data, *, weights, temperature, **options):
    """For several labels."""
    logits = hidden @ head / temperature[..., None]
    logs, real = jax.nn.log_softmax(logits), labels != IGNORED
    picked = jnp.where(real, jnp.take_along_axis(logs, labels * real, -1), 0)
    scores = jaxloss.RowScores(
        picked, jax.nn.logsumexp(logits, -1), -(jnp.exp(logs) * logs).sum(-1)
    )
    for _ in weights.shape:
        function = jax.vmap(function)
    found, weights = function(scores, data), weights * real.any(-1)
    losses = weights * (found[0] if options.get("has_aux") else found)
    by_reduction = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}
    loss = by_reduction[options.get("reduction", "mean")]
    return (loss, found[1] * real.any(-1)) if options.get("has_aux") else loss


def policy_inputs(rows, classes):
    """Those to train, and the others. Ids repeat or are ignored, and so are whole rows."""
    labels = class_ids(1, (*rows, 3), classes, ignored=0.3)
    labels[..., 2] = labels[..., 0]
    labels[uniform(2, rows) < 0.7] = IGNORED
    trained = head_inputs(rows, classes) | {
        "shares": uniform(3, (*rows, 3)),
        "bonus": np.float32(0.3),
    }
    trained |= {"temperature": uniform(4, rows), "weights": uniform(5, rows)}
    del trained["labels"]
    return trained, {"labels": labels}


def policy_loss(row_loss, arrays, **options):
    """It reads every score, its data and a value that it closes over."""

    def function(scores, shares):
        gain = jax.nn.softplus(shares @ scores.log_prob) + arrays["bonus"] * scores.entropy
        loss = 0.1 * scores.logsumexp**2 - gain * jnp.log(shares.sum())
        return (loss, arrays["bonus"] * scores.logsumexp) if options.get("has_aux") else loss

    operands = (arrays[name] for name in ("hidden", "head", "labels", "shares"))
    per_row = {name: arrays[name] for name in ("weights", "temperature")}
    return row_loss(function, *operands, **per_row, **options)
