"""What the allocator takes from the system, each case in a process of its own."""

import ctypes.util
import subprocess
import sys

import pytest

HEAD = """
import ctypes, re, resource, numpy as np, pytest, transduct
MIB = 1 << 20
def status(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
def leave(nbytes):
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + nbytes, resource.RLIM_INFINITY))
"""


def run(program):
    command = [sys.executable, "-c", HEAD + program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("limit_comes_first", [True, False])
def test_a_small_loss_leaves_the_address_space_to_others(limit_comes_first):
    run(f"""
transduct.set_num_threads(1)
logits, limit = np.zeros((1, 100, 21, 1000), np.float32), status("VmSize") + 1300 * MIB
if {limit_comes_first}:
    leave(1300 * MIB)
result = transduct.rnnt_loss(logits, np.ones((1, 20), int), [100], [20], blank=0)
assert transduct.default_allocator().stats().peak_reserved > 0
leave(limit - status("VmSize"))
np.empty(1100 * MIB, np.uint8)
""")


def test_limited_address_space_follows_use_and_trim_gives_it_back():
    run("""
pool, start = transduct.Allocator(), status("VmSize")
leave(1000 * MIB)
small = []
for size in (100, 300, 400, 900):
    block = pool.allocate(size * MIB)
    assert status("VmSize") - start < (size + 40) * MIB
    del block
    small.append(pool.allocate(1000))
    np.from_dlpack(small[-1]).fill(size // 100)
pool.trim()
assert status("VmSize") - start < 12 * MIB
assert [np.from_dlpack(block).mean() for block in small] == [1, 3, 4, 9]
with pytest.raises(MemoryError, match="ulimit -v"):
    pool.allocate(2000 * MIB)
""")


def test_numpy_touches_no_more_than_with_its_own_allocator():
    run("""
transduct.hooks.install_numpy()
start = status("VmRSS")
kept = [make(MIB, np.uint8) for make in (np.empty, np.zeros) for _ in range(200)]
kept.append(np.zeros(500 * MIB, np.uint8))
assert status("VmRSS") - start < 20 * MIB

grown, places = np.zeros(0, np.uint8), []
for step in range(1, 2001):
    grown.resize(step << 15, refcheck=False)
    places.append(grown.ctypes.data)
assert np.count_nonzero(np.diff(places)) < 25
""")


@pytest.mark.skipif(not ctypes.util.find_library("ucp"), reason="UCX is not installed")
def test_pages_move_with_the_hooks_of_ucx_installed():
    run("""
ucx = ctypes.CDLL("libucp.so.0")
unmapped_event, harmless = 1 << 17, ctypes.CDLL(None).getpid
assert ucx.ucm_set_event_handler(unmapped_event, 0, harmless, None) == 0
pool = transduct.Allocator()
first, fence = pool.allocate(20 * MIB), pool.allocate(2 * MIB)
np.from_dlpack(first).fill(7)
np.from_dlpack(fence).fill(9)
del first
second = pool.allocate(30 * MIB)
assert pool.stats().moved == 20 * MIB
# A page that has moved, and has not been dropped or put elsewhere, has brought its contents along.
assert np.count_nonzero(np.from_dlpack(second) == 7) == 20 * MIB
assert (np.from_dlpack(fence) == 9).all()
""")
