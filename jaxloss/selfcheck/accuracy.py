"""Values and gradients of the kernels beside the float64 reference."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxloss
from jaxloss.selfcheck import reference
from jaxloss.selfcheck.tolerances import chip_errors, tolerance

HEADING = "\nValues and gradients: the worst error, as a share of what the dtype and chip allow\n"

# Between them, these reach every way in which a kernel deals out a row.
_WIDTHS = (7, 47, 256, 1000, 4096, 8191, 32000, 50257, 131072, 262144, 600011)
_FEATURES = 64
_LARGEST_SCALED_LOGIT = 20  # that the drawn inputs reach, once capped and tempered
_SEVERAL = 5  # labels, excluded classes or best classes in a row
_MANY = 256  # rows; fewer are split more finely, to keep the device busy


class Check(NamedTuple):
    function: str
    rows: int
    classes: int
    dtype: str
    variant: str = ""
    filler_rows: int = 0  # rows of zeros ahead of those that are compared

    @property
    def name(self) -> str:
        shape = f"{self.rows + self.filler_rows}x{self.classes}"
        return f"check {self.function} {shape} {self.dtype} {self.variant}".rstrip()


def cases(small: bool) -> list[Check]:
    if small:
        return [
            Check("softmax", 3, 7, "bfloat16", "masked"),
            Check("cross_entropy", 3, 139, "float32", "options"),
            Check("linear_cross_entropy", 3, 16, "float32"),
            Check("linear_row_loss", 3, 16, "float32", "several labels"),
        ]
    # TPUs have no float16.
    half = "float16" if jax.default_backend() == "gpu" else "bfloat16"
    checks = []
    for classes in _WIDTHS:
        rows = min(1001, 2**21 // classes + 2)
        checks += [
            Check("softmax", rows, classes, "bfloat16", filler_rows=_MANY),
            Check("log_softmax", rows, classes, "float32"),
            Check("cross_entropy", rows, classes, "bfloat16", filler_rows=_MANY),
        ]
    for classes in (47, 1001, 50257, 131072):
        checks += [
            Check("softmax", 19, classes, half, "masked", _MANY),
            Check("log_softmax", 19, classes, "bfloat16", "one mask for all rows"),
            Check("cross_entropy", 19, classes, "float32", "options", _MANY),
            Check("cross_entropy", 19, classes, half, "dense"),
            Check("linear_cross_entropy", 67, classes, "bfloat16"),
        ]
    for classes in (1001, 50257):
        checks += [
            Check("log_probs", 19, classes, "bfloat16", "several labels", _MANY),
            Check("cross_entropy", 19, classes, "float32", "options per row"),
            Check("linear_log_probs", 67, classes, half, "several labels"),
            Check("linear_row_loss", 67, classes, "bfloat16", "several labels"),
            Check("linear_top_k", 67, classes, "bfloat16"),
            Check("linear_cross_entropy", 67, classes, "bfloat16", "exclude"),
            Check("linear_cross_entropy", 67, classes, "float32", "narrow matmuls"),
            Check("linear_distillation_loss", 67, classes, "bfloat16", "wider teacher"),
        ]
    checks.append(Check("linear_cross_entropy", 67, 50257, "float32", "options"))
    checks.append(Check("cross_entropy", 19, 1001, "float32", "small losses"))
    # These rows lie past element 2**31.
    checks.append(Check("softmax", 5, 131071, "bfloat16", filler_rows=16400))
    checks.append(Check("cross_entropy", 5, 131071, "bfloat16", filler_rows=16400))
    return checks


def _row_loss(scores: Any, data: Any) -> Any:
    """Of one row or of all. It reads every score."""
    return scores.logsumexp - data * scores.entropy - scores.log_prob.sum(-1)


def _row_loss_derivative(scores: reference.Scores, data: Any) -> tuple[reference.Scores, Any]:
    return reference.Scores(-1.0, 1.0, -data), -scores.entropy


def _arguments(check: Check) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The arrays to differentiate, the other arrays, and the static options."""
    rng, shape = np.random.default_rng(0), (check.rows, check.classes)

    def normal(scale: float, *shape: int) -> np.ndarray:
        return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(check.dtype))

    arrays: dict[str, Any] = {}
    options: dict[str, Any] = {}
    if check.function.startswith("linear"):
        inputs = {"hidden": normal(1, check.rows, _FEATURES)}
        inputs["head"] = normal(2 / _FEATURES**0.5, _FEATURES, check.classes)
    else:
        inputs = {"x" if "softmax" in check.function else "logits": normal(3, *shape)}
    if check.function == "linear_top_k":
        # On this grid the logits are exact, so that ties are too.
        inputs = {name: (np.round(x * 16) / 16).astype(x.dtype) for name, x in inputs.items()}
        options["k"] = _SEVERAL
    elif "x" not in inputs:
        size = (check.rows, _SEVERAL) if check.variant == "several labels" else (check.rows,)
        arrays["labels"] = rng.integers(check.classes - 1, size=size, dtype=np.int32)
        arrays["labels"][1] = -100
        if not check.function.endswith("log_probs"):
            options["reduction"] = "none" if "logits" in inputs else "sum"
    if check.function == "linear_row_loss":
        inputs["data"] = rng.uniform(0.5, 1.5, check.rows).astype(np.float32)
        options["function"] = _row_loss
    if check.variant == "dense":
        arrays["labels"] = rng.dirichlet(np.ones(check.classes), check.rows).astype(np.float32)
    elif check.variant == "small losses":
        inputs["logits"][arrays["labels"][:, None] == np.arange(check.classes)] = 30
    elif check.variant == "options":
        arrays["weights"] = rng.uniform(0.5, 1.5, check.rows).astype(np.float32)
        options |= {"label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 30.0, "temperature": 0.7}
        options["num_classes"] = check.classes - 1
    elif check.variant == "options per row":
        for name, least in {"label_smoothing": 0.1, "z_loss": 1e-3, "temperature": 0.7}.items():
            arrays[name] = rng.uniform(least, 2 * least, check.rows).astype(np.float32)
    elif check.variant == "several labels":
        arrays["labels"][0, 1:3] = arrays["labels"][0, 0], -100
    elif check.variant == "exclude":
        best = np.argsort(reference.project(inputs["hidden"], inputs["head"])[0])[
            :, -_SEVERAL:
        ].astype(np.int32)
        arrays["exclude"] = np.where(best == arrays["labels"][:, None], -1, best)
    elif check.variant == "narrow matmuls":
        options |= {"dtype": jnp.bfloat16, "chunk_size": 32}
    elif check.variant == "wider teacher":
        arrays["teacher_hidden"] = normal(1, check.rows, _FEATURES)
        arrays["teacher_head"] = normal(2 / _FEATURES**0.5, _FEATURES, check.classes + 7)
        options |= {"num_classes": check.classes - 1, "temperature": 2.0, "label_weight": 0.5}
    elif check.variant:
        arrays["where"] = rng.random(shape if check.variant == "masked" else (1, shape[1])) < 0.8
    return inputs, arrays, options


def _chip_tolerance(check: Check) -> float:
    """What a healthy chip's own functions may add to the error."""
    chip = chip_errors(jax.local_devices()[0].device_kind)
    # A probability is an exponential times the reciprocal of a sum of them.
    roundings = 2 * chip.exp + chip.reciprocal
    if check.variant.startswith("options"):
        # The cap and the temperature each divide, and a logit's error grows with the logit.
        roundings += _LARGEST_SCALED_LOGIT * (chip.tanh + 2 * chip.reciprocal)
    return roundings * float(jnp.finfo(jnp.float32).eps)


def _error(actual: Any, expected: np.ndarray, share: float) -> float:
    """1 is one rounding of the result, plus `share` of the largest one."""
    stored, actual = jnp.finfo(actual.dtype), np.asarray(actual, np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite]):
        return np.inf
    actual, expected = actual[finite], expected[finite]
    allowed = float(stored.eps) * abs(expected) + share * abs(expected).max()
    errors = abs(actual - expected) / (allowed + float(stored.smallest_subnormal))
    return float(np.nan_to_num(errors, nan=np.inf).max())


def _worst_error(check: Check, implementation: str) -> float:
    inputs, arrays, options = _arguments(check)
    plain = {name: option for name, option in options.items() if name != "chunk_size"}
    plain |= {"derivative": _row_loss_derivative} if "function" in options else {}
    expected, pull = getattr(reference, check.function)(**inputs, **arrays, **plain)
    expected, expected_ids = expected if "k" in options else (expected, None)
    cotangent = np.random.default_rng(1).uniform(-1, 1, np.shape(expected))
    cotangent = cotangent.astype(jnp.dtype(check.dtype if "x" in inputs else "float32"))
    function = functools.partial(
        getattr(jaxloss, check.function), implementation=implementation, **options
    )

    def fill(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(check.filler_rows * (len(x) > 1), 0)] + [(0, 0)] * (x.ndim - 1))

    @jax.jit
    def run(*operands: Any) -> Any:
        inputs, arrays, cotangent = jax.tree.map(fill, operands) if check.filler_rows else operands

        def with_ids(inputs: dict[str, Any]) -> Any:
            result = function(**inputs, **arrays)
            return result if "k" in options else (result, None)

        value, pull, ids = jax.vjp(with_ids, inputs, has_aux=True)
        results = value, ids, *pull(cotangent)
        return jax.tree.map(lambda x: x[check.filler_rows :] if x.ndim else x, results)

    with jax.default_matmul_precision("highest" if check.dtype == "float32" else "default"):
        value, ids, gradients = run(inputs, arrays, cotangent)
    if expected_ids is not None and not np.array_equal(ids, expected_ids):
        return np.inf
    expected_gradients = pull(cotangent)
    # The head's matmuls take the logits' gradient rounded to the input type.
    working = jnp.dtype(options.get("dtype", check.dtype) if "head" in inputs else "float32")
    of_value, of_gradient = (tolerance(x) + _chip_tolerance(check) for x in (jnp.float32, working))
    errors = [_error(gradients[name], expected_gradients[name], of_gradient) for name in inputs]
    return max(_error(value, np.asarray(expected), of_value), *errors)


def failure_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _run(implementation: str, check: Check) -> dict[str, Any]:
    try:
        error = _worst_error(check, implementation)
    except Exception as raised:  # One broken kernel should not hide the others' results.
        return {"case": check.name, "failure": failure_of(raised)}
    failure = f"{error:.3g} times the allowed error" if error > 1 else None
    return {"case": check.name, "failure": failure} | ({} if failure else {"error": error})


def run_all(checks: list[Check], implementation: str) -> Iterator[dict[str, Any]]:
    # Compiling takes most of the time. The interpreters, though, have global state.
    with ThreadPoolExecutor(8 if implementation == "pallas" else 1) as pool:
        yield from pool.map(functools.partial(_run, implementation), checks)


def describe(record: dict[str, Any]) -> str:
    outcome = f"FAILED: {record['failure']}" if record["failure"] else f"{record['error']:.2f} ok"
    return f"{record['case']:<70}{outcome}"
