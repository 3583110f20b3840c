"""Devices, fixtures and settings that every test file shares."""

import os

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

from jaxloss_kernels.fusing import FusingBackend

jax.config.update("jax_num_cpu_devices", 8)
# The tests keep every core busy, so compiling one program on several only adds work.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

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

pytest.register_assert_rewrite("helpers", "cases", "derivatives")

INTERPRETERS = ["gpu_interpret", "tpu_interpret"]


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests trace the same program anew. Each process of each run starts with none."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(params=["xla", *INTERPRETERS])
def implementation(request):
    """Each back end that runs without an accelerator."""
    return request.param


@pytest.fixture(params=INTERPRETERS)
def interpreter(request):
    """Each Pallas back end, in its interpreter."""
    return request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def tiled(monkeypatch):
    """Cuts a small head into class tiles on a CPU, as a large one is."""
    monkeypatch.setattr("jaxloss_kernels.head.plan.CPU_CACHED_LOGITS", 0)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(scope="module", params=["for a CPU", "for a GPU"])
def each_form(request):
    """Runs on a CPU what XLA gets for that platform. A GPU has other passes and no barrier."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "for a GPU":
            patch.setattr("jaxloss._run.backends.CpuBackend", lambda axis, **_: FusingBackend(axis))
            patch.setattr("jaxloss._inputs.stored._stored_p.bind", lambda logits: logits)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.fixture(params=["whole", "tiled"])
def each_tiling(request):
    if request.param == "tiled":
        request.getfixturevalue("tiled")


@pytest.fixture(
    params=[
        *[("xla", strategy) for strategy in (None, "speed", "memory")],
        ("xla", "speed", "tiled"),
        # An interpreter takes seconds to compile, so each runs one strategy.
        ("gpu_interpret", None),
        ("gpu_interpret", "speed"),
        ("tpu_interpret", None),
        ("tpu_interpret", "memory"),
    ],
    ids=lambda route: "-".join(part or "logits" for part in route),
)
def route(request):
    """Logits and the fused head, on each back end."""
    from cases import Route  # only once the devices are set

    if "tiled" in request.param:
        request.getfixturevalue("tiled")
    return Route(*request.param[:2])
