"""Accuracy with a TPU's coarse functions, whose errors are simulated on a CPU."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, expect, normal
from jax import lax
from jax._src.interpreters import mlir
from tpu_lowering import CHIPS

import jaxloss
from jaxloss.selfcheck import accuracy, reference
from jaxloss_kernels import elementary

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="simulates a chip on a CPU")

# In ULP, from https://docs.jax.dev/en/latest/accuracy.html. Division is given the reciprocal's.
WORST_ERRORS = {
    "v5e": {"log": 4030, "log1p": 4034, "expm1": 1772, "exp": 116, "div": 198, "tanh": 1365},
    "v5p": {"log": 62, "log1p": 63, "expm1": 1357, "exp": 109, "div": 40, "tanh": 92},
    "v6e": {"log": 2, "log1p": 3, "expm1": 64, "exp": 64, "div": 1, "tanh": 1},
}
COARSE_LOGARITHMS = {name: WORST_ERRORS["v5e"][name] for name in ("log", "log1p", "expm1")}


def _off_by(ulps, result):
    """By the whole error, up or down. Only 0 and 1 stay exact."""
    bits = lax.bitcast_convert_type(result, jnp.int32)
    moved = lax.bitcast_convert_type(bits + jnp.where(bits & 4, ulps, -ulps), jnp.float32)
    return jnp.where(jnp.isfinite(result) & (abs(result) > 1e-37) & (result != 1), moved, result)


def _coarse_lowering(primitive, ulps):
    exact = mlir._lowerings[primitive].rule
    spoil = mlir.lower_fun(functools.partial(_off_by, ulps), multiple_results=False)

    def rule(context, *operands, **params):
        results = exact(context, *operands, **params)
        if context.avals_out[0].dtype != jnp.float32:
            return results
        return spoil(context.replace(avals_in=context.avals_out), *results)

    return mlir.LoweringRuleEntry(rule, mlir._lowerings[primitive].inline)


@pytest.fixture
def simulate(monkeypatch):
    """Gives JAX's functions these errors, and the CPU the forms that jaxloss has for a TPU."""

    def with_errors(errors):
        rules = mlir._platform_specific_lowerings
        for primitive, rule in rules["tpu"].items():
            if primitive.name.startswith("jaxloss_"):
                monkeypatch.setitem(rules["cpu"], primitive, rule)
        for name, ulps in errors.items():
            primitive = getattr(lax, f"{name}_p")
            for platform in ("cpu", "tpu"):
                monkeypatch.setitem(rules[platform], primitive, _coarse_lowering(primitive, ulps))
        jax.clear_caches()

    yield with_errors
    jax.clear_caches()


def as_lowered_for_tpu(function, *arguments):
    """Runs on the CPU the program that a TPU would be given."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jax.jit(function), platforms=["tpu"], disabled_checks=anywhere)
    return export(*arguments).call(*arguments)


def ulps_between(actual, exact):
    return np.max(abs(np.float64(actual) - exact) / np.spacing(abs(np.float32(exact))))


POSITIVE = np.concatenate([np.geomspace(1e-37, 3e38, 50_000), np.linspace(1e-3, 4, 200_000)])
FUNCTIONS = {
    "log": POSITIVE,
    "log1p": np.concatenate([POSITIVE, -POSITIVE[POSITIVE < 0.9999], [2**-24 - 1]]),
    "expm1": np.concatenate([POSITIVE[POSITIVE < 80], -POSITIVE]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_polynomials_are_accurate_where_the_chip_is_not(name, simulate):
    simulate(COARSE_LOGARITHMS)
    x = np.float32(FUNCTIONS[name])
    exact = getattr(np, name)(np.float64(x))
    assert ulps_between(as_lowered_for_tpu(getattr(elementary, name), x), exact) <= 3
    assert ulps_between(as_lowered_for_tpu(getattr(jnp, name), x), exact) > 1000


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_ends_of_the_domain(name):
    x = np.float32([-np.inf, -2, -1, 0, 1, np.inf, np.nan])
    assert_close(as_lowered_for_tpu(getattr(elementary, name), x), getattr(jnp, name)(x))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_under_vmap_and_shard_map(name):
    def orders(function):
        first = jax.grad(function)
        second = jax.jacfwd(first)
        return jax.vmap(lambda x: jnp.stack([f(x) for f in (first, second, jax.grad(second))]))

    x = np.float32([1e-9, 0.3, 1, 7])
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], ("rows",)), jax.P("rows")
    ours = orders(getattr(elementary, name))
    split = jax.shard_map(ours, mesh=mesh, in_specs=rows, out_specs=rows)
    assert_close(jax.jit(split)(x), jax.jit(orders(getattr(jnp, name)))(x), scale=0)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("platform", "dtype"), [("cpu", "float32"), ("cuda", "float32"), ("tpu", "float64")]
)
def test_elsewhere_they_are_jaxs_own(name, platform, dtype, x64):
    def program(module):
        traced = jax.jit(lambda x: getattr(module, name)(x)).trace(np.ones(3, dtype))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert program(elementary) == program(lax)


def test_an_export_for_several_platforms_takes_any_number_of_rows():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows"), jnp.float32)
    exported = jax.export.export(jax.jit(elementary.log1p), platforms=["tpu", "cpu"])(rows)
    assert_close(exported.call(np.float32([1e-9, 3])), np.log1p([1e-9, 3]), scale=0)


LOGITS = normal(0, (8, 40))
LOGITS[:, 0] = np.linspace(2, 30, 8)
LABELS = np.zeros(8, np.int32)
ONE_HOT = np.float32(LABELS[:, None] == np.arange(40))


def small_figures(logits):
    def stats(logits):
        return jaxloss.cross_entropy(logits, ONE_HOT, return_stats=True)[1]

    return {
        "loss": jaxloss.cross_entropy(logits, LABELS, reduction="none"),
        "head": jaxloss.linear_cross_entropy(logits, jnp.eye(40), LABELS, reduction="none"),
        "log_softmax": jaxloss.log_softmax(logits),
        "dense": stats(logits).loss,
        "entropy": stats(logits).entropy,
        "slope of log_prob": jax.grad(lambda x: stats(x).log_prob.sum())(logits),
    }


@pytest.mark.parametrize(
    ("errors", "roundings"),
    [(COARSE_LOGARITHMS, 32), (WORST_ERRORS["v5e"], 32 + 2 * 116 + 198)],
    ids=["logarithms", "all functions"],
)
def test_small_figures_on_the_default_path(simulate, errors, roundings):
    simulate(errors)
    log_p = expect("log_softmax", x=LOGITS)[0]
    loss, pull = expect("cross_entropy", logits=LOGITS, labels=LABELS, reduction="none")
    expected = dict.fromkeys(["loss", "head", "dense"], loss) | {
        "log_softmax": log_p,
        "entropy": -(np.exp(log_p) * log_p).sum(-1),
        "slope of log_prob": pull(-1.0)["logits"],
    }
    for name, figure in as_lowered_for_tpu(small_figures, LOGITS).items():
        np.testing.assert_allclose(figure, expected[name], roundings * 2.0**-23, err_msg=name)


@pytest.mark.parametrize("implementation", ["xla", "tpu_interpret"])
def test_log_probabilities_and_divergences_need_no_logarithm_of_the_chip(simulate, implementation):
    simulate(COARSE_LOGARITHMS)
    log_p = jaxloss.log_softmax(LOGITS, implementation=implementation)
    assert_close(log_p, expect("log_softmax", x=LOGITS)[0], scale=0)
    sides, options = (LOGITS, normal(1, LOGITS.shape)), {"beta": 0.5, "reduction": "none"}
    loss = jaxloss.distillation_loss(*sides, **options, implementation=implementation)
    assert_close(loss, reference.distillation_loss(*sides, **options)[0], scale=0)


SELF_CHECKS = [
    accuracy.Check("log_softmax", 19, 47, "float32"),
    accuracy.Check("cross_entropy", 19, 139, "float32", "small losses"),
    accuracy.Check("cross_entropy", 19, 1001, "float32", "options"),
]


@pytest.fixture
def self_check(monkeypatch):
    def failures(chip, checks):
        device = SimpleNamespace(device_kind=CHIPS[chip].kind)
        local = SimpleNamespace(**vars(jax) | {"local_devices": lambda: [device]})
        monkeypatch.setattr(accuracy, "jax", local)
        return [record["failure"] for record in accuracy.run_all(checks, "tpu_interpret")]

    return failures


@pytest.mark.parametrize("chip", WORST_ERRORS)
def test_the_self_check_passes_a_healthy_chip(simulate, self_check, chip):
    simulate(WORST_ERRORS[chip])
    assert self_check(chip, SELF_CHECKS) == [None] * len(SELF_CHECKS)


def test_the_self_check_fails_a_chip_that_is_worse_than_its_kind(simulate, self_check):
    simulate(WORST_ERRORS["v5e"])
    assert "times the allowed error" in self_check("v6e", SELF_CHECKS[-1:])[0]
