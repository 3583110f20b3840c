"""What a call tells of each row."""

from typing import NamedTuple

from jax import Array


class RowStats(NamedTuple):
    """What `return_stats=True` gives: arrays of the rows' shape.

    The floating ones have their true derivatives, at no cost unless a loss is built on them.
    All describe the capped and tempered logits. A dense target's label is its first maximum.
    Rows with weight 0 keep their statistics; ignored rows hold zeros. An invalid label has the
    largest int32 as its `rank`, and NaN figures if its row has a weight.

    Attributes:
        loss: The cross-entropy without weights, smoothing or z-loss.
        weight: The row's entry of `weights`, or 1.
        log_prob: The label's log-probability.
        logsumexp: The logarithm of the softmax's normalizer.
        entropy: Of the softmax, in nats.
        prediction: The first class with the largest logit.
        rank: How many classes come before the label. Ties go to the lower index.
        valid: Whether the row has a real label: not ignored, out of range or all zero.
    """

    loss: Array
    weight: Array
    log_prob: Array
    logsumexp: Array
    entropy: Array
    prediction: Array
    rank: Array
    valid: Array


class RowScores(NamedTuple):
    """What the function of `linear_row_loss` is told of one row. Only what it reads is computed.

    Attributes:
        log_prob: The label's log-probability, or `[k]` of them, with 0 for an ignored one.
        logsumexp: The logarithm of the softmax's normalizer.
        entropy: Of the softmax, in nats.
    """

    log_prob: Array
    logsumexp: Array
    entropy: Array
