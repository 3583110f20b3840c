"""Devices, fixtures and settings that every test file shares."""

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

from jaxloss_kernels.head import plan

jax.config.update("jax_num_cpu_devices", 8)
# Heads small enough to test quickly would otherwise fit one tile.
plan.CPU_CACHED_LOGITS = 0

# Every example compiles a program, so there is no deadline, and shrinking would take minutes.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("helpers", "cases")

INTERPRETERS = ["gpu_interpret", "tpu_interpret"]
needs_interpreters = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="the Pallas interpreters need JAX 0.11.2"
)
_interpreters = [pytest.param(name, marks=needs_interpreters) for name in INTERPRETERS]


@pytest.fixture(params=["xla", *_interpreters])
def implementation(request):
    """Each back end that runs without an accelerator."""
    return request.param


@pytest.fixture(params=_interpreters)
def interpreter(request):
    """Each Pallas back end, in its interpreter."""
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(
    params=[
        *[("xla", strategy) for strategy in (None, "speed", "memory")],
        # An interpreter takes seconds to compile, so each runs one strategy.
        pytest.param(("gpu_interpret", None), marks=needs_interpreters),
        pytest.param(("gpu_interpret", "speed"), marks=needs_interpreters),
        pytest.param(("tpu_interpret", None), marks=needs_interpreters),
        pytest.param(("tpu_interpret", "memory"), marks=needs_interpreters),
    ],
    ids=lambda route: f"{route[0]}-{route[1] or 'logits'}",
)
def route(request):
    """Logits and the fused head, on each back end."""
    from cases import Route  # only once the devices are set

    return Route(*request.param)
