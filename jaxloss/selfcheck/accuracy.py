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
    checks.append(Check("linear_cross_entropy", 67, 50257, "float32", "options"))
    checks.append(Check("cross_entropy", 19, 1001, "float32", "small losses"))
    # These rows lie past element 2**31.
    checks.append(Check("softmax", 5, 131071, "bfloat16", filler_rows=16400))
    checks.append(Check("cross_entropy", 5, 131071, "bfloat16", filler_rows=16400))
    return checks


def _arguments(check: Check) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The arrays to differentiate, the other arrays, and the static options."""
    rng, shape = np.random.default_rng(0), (check.rows, check.classes)

    def normal(scale: float, *shape: int) -> np.ndarray:
        return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(check.dtype))

    arrays: dict[str, Any] = {}
    options: dict[str, Any] = {}
    if check.function == "linear_cross_entropy":
        inputs = {"hidden": normal(1, check.rows, _FEATURES)}
        inputs["head"] = normal(2 / _FEATURES**0.5, _FEATURES, check.classes)
    else:
        inputs = {"logits" if check.function == "cross_entropy" else "x": normal(3, *shape)}
    if "x" not in inputs:
        arrays["labels"] = rng.integers(check.classes - 1, size=check.rows, dtype=np.int32)
        arrays["labels"][1] = -100
        options["reduction"] = "none" if "logits" in inputs else "sum"
    if check.variant == "dense":
        arrays["labels"] = rng.dirichlet(np.ones(check.classes), check.rows).astype(np.float32)
    elif check.variant == "small losses":
        inputs["logits"][arrays["labels"][:, None] == np.arange(check.classes)] = 30
    elif check.variant == "options":
        arrays["weights"] = rng.uniform(0.5, 1.5, check.rows).astype(np.float32)
        options |= {"label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 30.0, "temperature": 0.7}
        options["num_classes"] = check.classes - 1
    elif check.variant:
        arrays["where"] = rng.random(shape if check.variant == "masked" else (1, shape[1])) < 0.8
    return inputs, arrays, options


def _chip_tolerance(check: Check) -> float:
    """What a healthy chip's own functions may add to the error."""
    chip = chip_errors(jax.local_devices()[0].device_kind)
    # A probability is an exponential times the reciprocal of a sum of them.
    roundings = 2 * chip.exp + chip.reciprocal
    if check.variant == "options":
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
    expected, pull = getattr(reference, check.function)(**inputs, **arrays, **options)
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
        value, pull = jax.vjp(lambda inputs: function(**inputs, **arrays), inputs)
        results = value, *pull(cotangent)
        return jax.tree.map(lambda x: x[check.filler_rows :] if x.ndim else x, results)

    with jax.default_matmul_precision("highest" if check.dtype == "float32" else "default"):
        value, gradients = run(inputs, arrays, cotangent)
    expected_gradients = pull(cotangent)
    # The head's matmuls take the logits' gradient rounded to the input type.
    working = jnp.dtype(check.dtype if "head" in inputs else "float32")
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
    return f"{record['case']:<62}{outcome}"
