import gc
import os
import zlib

import pytest

from tests.emulator.launch import LOWERED
from tests.support import BACKENDS, evidence
from tilesched.arch.evidence import PATH
from tilesched.codegen import toolchain
from tilesched.runtime import driver


def pytest_addoption(parser):
    parser.addoption("--target", help="the target that the rules are tested for; by default the GPU's, or sm_90a")
    parser.addoption("--evidence", action="store_true", help="record what the passing tests show")


def pytest_configure(config):
    gc.set_threshold(50_000, 20, 100)  # programs are many small objects, and few of them are in cycles
    if target := config.getoption("--target"):
        os.environ["TILESCHED_TEST_TARGET"] = target
    if config.getoption("--evidence") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(evidence.Recorder(PATH))


def pytest_collection_finish():
    gc.freeze()  # full collections need not walk the modules and the tests' records


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    evidence.noted.clear()
    LOWERED.clear()  # this test may patch the compiler
    result = yield
    item.user_properties.append((evidence.PROPERTY, sorted(set(evidence.noted))))
    return result


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ.update(toolchain.cache_folders())  # these stay: the simulator's first build takes minutes
    os.environ["TILESCHED_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("traces"))


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def execute(request):
    """`execute(schedule, *numpy_arrays, **scalars)` runs the generated code; a test gets each backend in turn."""
    return BACKENDS[request.param]


@pytest.fixture(
    params=["emulator", *(pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("gpu", "simulator"))]
)
def execute_or_simulate(request):
    """Like `execute`, with the simulator as a third backend. That takes up to a minute for each kernel."""
    return BACKENDS[request.param]


@pytest.fixture
def fresh_torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def on_cpu(monkeypatch):
    """A swapped model gives tensors on the CPU to its kernels."""
    from tilesched.autotune.models import forwards

    monkeypatch.setattr(forwards, "devices_of", lambda kernel: (forwards.torch.device("cpu"),))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen, samples = set(), {}
    for item in items:
        if item.get_closest_marker("first_case_quick") and not any(map(item.get_closest_marker, ("gpu", "simulator"))):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)
        if (sampled := item.get_closest_marker("sampled")) and item.get_closest_marker("slow"):
            case = item.nodeid.encode()  # by a hash, since a stride could always fall on one target
            if samples.setdefault(item.function, item) is not item and zlib.crc32(case) % sampled.args[0]:
                item.add_marker(pytest.mark.exhaustive)
        if item.get_closest_marker("slow_to_simulate") and item.get_closest_marker("simulator"):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not driver.has_gpu():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("slow") and not item.config.getoption("markexpr"):
        pytest.skip("is slow; select it with -m slow")
    if item.get_closest_marker("simulator"):
        if obstacle := toolchain.obstacle():
            pytest.skip(f"{obstacle} Or run .ci/simulate, which installs it.")
        if "simulator" not in item.config.getoption("markexpr"):
            pytest.skip("compiles Rust for the simulator; select it with -m simulator")
