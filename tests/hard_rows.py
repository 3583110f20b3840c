"""Seeded calls whose rows are masked, dropped or far from zero, each with what to differentiate."""

import os
import random
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from helpers import IGNORED, traced_options
from row_functions import blended, curved

OPTIONS = {
    "softmax": [],
    "log_softmax": [],
    "nll_loss": ["weights"],
    "cross_entropy": list(traced_options((), 1)),
    "distillation_loss": ["weights", "temperature"],
    "linear_cross_entropy": list(traced_options((), 1)),
    "linear_log_probs": ["softcap", "temperature"],
    "linear_distillation_loss": ["weights", "softcap", "temperature"],
    "log_probs": ["softcap", "temperature"],
    "linear_top_k": ["softcap", "temperature"],
    "linear_row_loss": ["weights", "softcap", "temperature"],
}
NAMES = [*OPTIONS, "cross_entropy", "linear_cross_entropy"]
# The options that may have the rows' shape, and what they may then be multiplied by.
ROW_FACTORS = {
    "temperature": [0.5, 1, 1.25],
    "label_smoothing": [0.5, 1, 2],
    "z_loss": [0.5, 1, 2],
    "label_weight": [0, 1, 3],
}
STATISTICS = ["loss", "log_prob", "logsumexp", "entropy"]
COTANGENT_SIZES = [2.0**-10, 1.0, 2.0, 2.0**15]
SMALL = [(7, 3), (9, 6), (7, 17), (9, 41)]
# Large enough for a CPU's shortcuts, and for several class tiles or several chunks.
LARGE = [(33, 2305), (601, 131)]


def seeds(first, count):
    return range(first, first + count * int(os.environ.get("JAXLOSS_DRAWS", 1)))


class Form(NamedTuple):
    """All that decides the compiled program, so that one program serves many seeds."""

    name: str
    rows: int
    classes: int
    dtype: type
    dense: bool
    masked: bool  # whether `where` is given
    labels: tuple | None  # the shape of a row's class ids, if the function has labels
    excluded: int  # the width of `exclude`, if it is given
    teacher_classes: int
    options: tuple  # the traced ones
    per_row: tuple  # those of them that have the rows' shape, beside the weights
    static: tuple
    trained: tuple


def drawn_form(seed, sizes, dtypes=(np.float32,) * 3 + (jnp.bfloat16, np.float16)):
    """Successive seeds go through the functions in turn."""
    draw = random.Random(seed)
    name = NAMES[seed % len(NAMES)]
    through_head = name.startswith("linear")

    def some(names):
        return [each for each in names if draw.random() < 0.5]

    rows, classes = draw.choice(sizes)
    options, static = some(OPTIONS[name]), {}
    dense = name in ("nll_loss", "cross_entropy") and draw.random() < 0.5
    labels = None if "softmax" in name or name == "linear_top_k" else ()
    if name.endswith(("log_probs", "row_loss")):
        labels = draw.choice([(), (1,), (3,), (20,)])
    if name.endswith("log_probs"):
        static["return_entropy"] = draw.random() < 0.5
    elif name == "linear_top_k":
        static["k"] = draw.choice([1, 2, classes - classes // 2])
    elif "softmax" not in name:
        static["reduction"] = draw.choice(["none", "none", "mean", "sum"])
        options += some(["denominator"] * (static["reduction"] == "mean"))
    if through_head:
        static["strategy"] = draw.choice(["auto", "speed", "memory"])
        static["chunk_size"] = draw.choice([None, None, rows // 3])
        if len(dtypes) > 1 and draw.random() < 0.2:
            static["dtype"] = jnp.bfloat16
    if name == "linear_row_loss":
        static["function"] = draw.choice([curved, blended])
        options.append("data")
    if "softmax" not in name and name != "nll_loss" and draw.random() < 0.5:
        static["num_classes"] = classes - draw.choice([1, classes // 2])
    teacher_classes = classes
    if "distillation" in name:
        static["beta"] = draw.choice([0, 0.4, 1])
        labels = draw.choice([None, (), ()])
        options += some(["label_weight"] * (labels is not None))
        if "num_classes" in static:
            teacher_classes = draw.choice([classes, static["num_classes"], classes + 3])
    inputs = ["hidden", "head", "bias"] if through_head else [_scores_name(name)]
    others = options + ["labels"] * dense
    trained = some(inputs + inputs[:1] + others * (draw.random() < 0.7)) or inputs[:1]
    has_statistics = name.endswith(("cross_entropy", "distillation_loss")) and labels is not None
    if has_statistics and draw.random() < 0.5:
        static["statistics"] = tuple(some(STATISTICS))
    return Form(
        name,
        rows,
        classes,
        draw.choice(dtypes),
        dense,
        masked=not through_head and name != "nll_loss" and draw.random() < 0.5,
        labels=labels,
        excluded=draw.choice([0, 0, 1, 12]) * through_head,
        teacher_classes=teacher_classes,
        options=tuple(options),
        per_row=tuple(some(each for each in options if each in ROW_FACTORS)),
        static=tuple(static.items()),
        trained=tuple(sorted({*trained})),
    )


def _scores_name(name):
    return "x" if "softmax" in name else "log_probs" if name == "nll_loss" else "logits"


def hard_call(form, seed, junk=True):
    """The arguments, a direction in the trained ones, and a cotangent.

    With `junk`, what is dropped may hold NaN, infinities, and invalid ids and options.
    """
    rng, static = np.random.default_rng(seed), dict(form.static)
    shape, real = (form.rows, form.classes), static.get("num_classes", form.classes)
    lowest = float(jnp.finfo(form.dtype).min)
    fill = rng.choice([-np.inf, lowest, max(-1e9, lowest)])

    def share(of, among=True):
        return (rng.random(form.rows) < of) & among

    def grid(*shape):
        """Coarse enough that sums and products are exact."""
        return np.round(rng.normal(size=shape) * 4) / 4

    offered = traced_options(form.rows, form.classes) | {"denominator": np.float32(3)}
    offered["temperature"] = np.float32(rng.choice([0.25, 0.9, 1, 2]))
    offered["softcap"] = np.float32(rng.choice([0.5, 4, 30]))
    offered |= {"label_weight": np.float32(0.5), "data": np.float32(rng.uniform(-1, 1, form.rows))}
    for name in form.per_row:
        offered[name] = np.float32(offered[name] * rng.choice(ROW_FACTORS[name], form.rows))
    arguments = {name: offered[name] for name in form.options} | static

    per_row = static.get("reduction", "none") == "none"
    labelled = form.labels is not None
    unweighted, ignored = share(0.2, "weights" in arguments), share(0.25, labelled)
    masked_afterwards = share(0.3, per_row)
    if "weights" in arguments:
        arguments["weights"] = arguments["weights"] * ~unweighted
    if "labels" in form.trained:
        ignored &= masked_afterwards  # a mean jumps where a target leaves 0
    # A learned weight of 0 has a true gradient, which reads its row.
    unread = (masked_afterwards | ignored | unweighted & ("weights" not in form.trained)) & junk
    for name in form.per_row + ("data",) * ("data" in arguments):
        arguments[name][share(0.5, unread)] = rng.choice([np.nan, np.inf, -1, 0])

    hidden_classes = rng.random(form.classes) < rng.choice([0, 0.3, 0.7])
    hidden_classes[rng.integers(real)] = False
    offset = rng.choice([0, 0, -100, 100], form.rows)[:, None]
    spoiled = share(0.3, unread)[:, None]

    def projection(prefix, features):
        hidden = np.hstack([offset, grid(form.rows, features) * ~share(0.15)[:, None]])
        head = np.vstack([np.ones((1, form.classes)), grid(features, form.classes)])
        head[:, real:] = rng.choice([0, np.nan if junk else 0])
        return {
            f"{prefix}hidden": np.where(spoiled, rng.choice([np.nan, np.inf, 1e4]), hidden),
            f"{prefix}head": head,
            f"{prefix}bias": np.where(hidden_classes, fill, 0),
        }

    def scores():
        values = 2 * grid(*shape) * ~share(0.15)[:, None] + offset
        values = np.where(hidden_classes | wholly_masked, fill, values)
        return np.where(spoiled, rng.choice([np.nan, np.inf]), values)

    # The z-loss of a row of the lowest number overflows, and then infinities may meet.
    countable = fill > (lowest if "z_loss" in arguments and not junk else -np.inf)
    wholly_masked = share(0.2, unread | ignored | countable)[:, None]
    if form.name.startswith("linear"):
        wide = projection("", 3) | (
            projection("teacher_", 2) if "distillation" in form.name else {}
        )
    else:
        wide = {_scores_name(form.name): scores()}
        wide |= {"teacher_logits": scores()} if "distillation" in form.name else {}
    for name in wide.keys() & {"teacher_logits", "teacher_head", "teacher_bias"}:
        wide[name] = wide[name].take(range(form.teacher_classes), -1, mode="clip")
    arguments |= {name: values.astype(form.dtype) for name, values in wide.items()}

    allowed = np.broadcast_to(~hidden_classes & (np.arange(form.classes) < real), shape)
    labels = np.argmax(rng.random(shape) * allowed, -1)
    if form.masked:
        arguments["where"] = (rng.random(shape) < 0.7) | (
            labels[:, None] == np.arange(form.classes)
        )
        allowed = allowed & arguments["where"]
    if form.excluded:
        ids = rng.integers(-2, real, (form.rows, form.excluded))
        ids[ids == labels[:, None]] = -1
        allowed = allowed & (ids[..., None] != np.arange(form.classes)).all(1)
        ids[share(0.3, unread), 0] = form.classes
        arguments["exclude"] = np.int32(ids)
    if form.dense:
        targets = rng.random(shape) * (allowed | share(0.5, unread)[:, None]) * ~ignored[:, None]
        arguments["labels"] = np.float32(targets / np.maximum(targets.sum(-1, keepdims=True), 0.5))
    elif form.labels:
        several = (form.rows, *form.labels)
        places = rng.integers(allowed.sum(-1, keepdims=True), size=several)
        ids = np.take_along_axis(np.argsort(~allowed, -1), places, -1)
        ids[:, 1:][rng.random(several)[:, 1:] < 0.3] = IGNORED
        ids = np.where(
            share(0.5, unread)[:, None], rng.integers(-1, form.classes + 1, several), ids
        )
        arguments["labels"] = np.int32(
            np.where(ignored[:, None], IGNORED, rng.permuted(ids, axis=1))
        )
    elif labelled:
        labels = np.where(share(0.5, unread), rng.integers(-1, form.classes + 1, form.rows), labels)
        arguments["labels"] = np.int32(np.where(ignored, IGNORED, labels))

    def direction(name):
        x = np.float64(arguments[name])
        # Central differences can neither cross 0 in a weight or target nor move a huge number.
        movable = np.abs(x) > 0 if name in ("weights", "labels") else ~(np.abs(x) > 1e3)
        if name == "head":
            movable[0] = False  # it multiplies the offsets
        size = np.minimum(np.abs(x), 1) if name in ("weights", "labels") else 1
        return np.asarray(rng.uniform(-1, 1, x.shape) * movable * size).astype(
            arguments[name].dtype
        )

    size = rng.choice(COTANGENT_SIZES)

    def cotangent(*more):
        if not per_row:
            return np.float32(size * rng.choice([1, 1, 1, 0]))
        if "softmax" in form.name:
            values = rng.uniform(-1, 1, shape) * ~masked_afterwards[:, None]
            return (size * values * (arguments["x"] > -1e3)).astype(form.dtype)
        return np.float32(size * rng.uniform(-1, 1, (*more, form.rows)) * ~masked_afterwards).T

    if form.name == "linear_top_k":
        # Classes under a finite mask tie in float32 alone.
        ordered = np.arange(static["k"]) < allowed.sum(-1, keepdims=True)
        cotangents = cotangent(static["k"]) * (ordered | (fill == -np.inf))
    else:
        cotangents = cotangent(*form.labels) if "return_entropy" in static else cotangent()
    if static.get("return_entropy"):
        cotangents = cotangents, cotangent()
    if "statistics" in static:
        read = ~(masked_afterwards | unread)
        cotangents = (
            cotangents,
            {
                name: np.float32(size * rng.uniform(-1, 1, form.rows) * read)
                for name in static["statistics"]
            },
        )
    return arguments, {name: direction(name) for name in form.trained}, cotangents
