"""Row functions that take one row or all of them, with the derivatives that the reference needs."""

import numpy as np

from jaxloss.selfcheck.reference import Scores


def _shares(scores, data):
    """Unequal, so that the order of several labels matters."""
    several = scores.log_prob.ndim > data.ndim
    return 1 / np.arange(1, scores.log_prob.shape[-1] + 1, dtype=np.float32) if several else None


def _over_labels(terms, scores, data):
    shares = _shares(scores, data)
    return terms if shares is None else terms @ shares


def _per_label(slopes, scores, data):
    shares = _shares(scores, data)
    return slopes * data if shares is None else slopes * data[..., None] * shares


def curved(scores, data):
    """Reads the log-probabilities alone."""
    return data * _over_labels(scores.log_prob**2 / 16 - scores.log_prob, scores, data)


def _curved_derivative(scores, data):
    by_log_prob = _per_label(scores.log_prob / 8 - 1, scores, data)
    return Scores(by_log_prob, 0.0, 0.0), curved(scores, np.ones_like(data))


def blended(scores, data):
    """Reads every score, and is not 0 where they all are."""
    return curved(scores, data) + (data**2 + scores.logsumexp / 256) * (1 + scores.entropy)


def _blended_derivative(scores, data):
    slopes, by_data = _curved_derivative(scores, data)
    return (
        Scores(slopes.log_prob, (1 + scores.entropy) / 256, data**2 + scores.logsumexp / 256),
        by_data + 2 * data * (1 + scores.entropy),
    )


DERIVATIVES = {curved: _curved_derivative, blended: _blended_derivative}
