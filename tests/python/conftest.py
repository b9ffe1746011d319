import os
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import transduct
from transduct._torch_internals import start_lazy_backend

# Not our own count of devices: if PyTorch can use a card and we can't, the tests are to fail.
HAS_GPU = transduct._core.built_with_cuda() and torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        help="run only the tests that take `device`, on this one. `npu` is simulated, unless "
        "torch_npu is installed",
    )


def pytest_configure(config):
    """No test, and no process that one starts, reaches the model hub or the user's caches."""
    register_device(config.getoption("--device"))
    caches = Path(__file__).resolve().parents[2] / "build/test-caches"
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[name] = str(caches / name.lower())


def register_device(name):
    """A new device changes PyTorch for the whole process, so it gets a run of pytest to itself."""
    if name == "npu" and not hasattr(torch, "npu"):
        import simulated_npu

        simulated_npu.register()
    elif name == "lazy":
        start_lazy_backend()


def pytest_generate_tests(metafunc):
    """The contract is the same on every device."""
    has_its_own = any(
        x.args[0] == "device" for x in metafunc.definition.iter_markers("parametrize")
    )
    if "device" in metafunc.fixturenames and not has_its_own:
        chosen = metafunc.config.getoption("--device")
        usual = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
        metafunc.parametrize("device", [chosen] if chosen else usual, indirect=True)


def reason_to_skip(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    device = parameters.get("device")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        return "no CUDA device"
    if item.get_closest_marker("kernels") and device not in ("cpu", "cuda"):
        return "it is about our own kernels or operators"
    if device == "npu" and item.config.getoption("--device") != "npu":
        return "test_simulated_devices.py runs it"
    if device == "lazy" and "autocast" in item.name:
        return "PyTorch has no autocast for this device"
    uses_float64 = any(x is torch.float64 for x in parameters.values())
    if device == "npu" and (uses_float64 or item.get_closest_marker("float64")):
        return "the npu has no float64"
    return None


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--device"):
        on_a_device = [item for item in items if "device" in item.fixturenames]
        items[:] = [item for item in on_a_device if item.callspec.params["device"] == chosen]
    for item in items:
        if reason := reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_interrupts():
    """A shell starts background jobs with SIGINT ignored, and child processes inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


@pytest.fixture(scope="module")
def shortlists_at_any_size():
    """The fused loss takes a shortlist even for shapes that are too small to gain by it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRANSDUCT_SHORTLIST_ANY_SIZE", "1")
        yield


@pytest.fixture
def jax():
    """JAX, where it is installed. Elsewhere `import jax` would find our folder of its tests."""
    pytest.importorskip("jax.numpy")
    return pytest.importorskip("jax")


@pytest.fixture
def child_process():
    """As `subprocess.Popen` in a `with` block, whose end kills the process and can't hang."""

    @contextmanager
    def start(*arguments, **keywords):
        with subprocess.Popen(*arguments, **keywords) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


@pytest.fixture
def device(request):
    return request.param


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` runs with PyTorch alone, so it does not import files that have no such test."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return (
            not re.search(r"mark\.gpu|def test_\w+\(\s*device", collection_path.read_text()) or None
        )
    return None
