"""What happens to queued work when a process ends with its communicator and streams open."""

import os
import subprocess
import sys

import numpy as np
import pytest

import transduct

EXITING = """
import code, multiprocessing, sys, threading, time, numpy as np, transduct
ending, process = sys.argv[1:]

def main():
    global comm, stream
    comm, stream = transduct.Communicator(), transduct.Stream()
    threading.Thread(target=comm.recv, args=(np.zeros(1), 0), daemon=True).start()
    stream.launch(lambda: time.sleep(0.2))
    comm.send(np.arange(1_000_000), 0, stream)
    stream.launch(lambda: print("ran", flush=True))
    if ending == "crash":
        raise KeyError
    if ending == "return after an error at a prompt":
        code.InteractiveInterpreter().runsource("1 / 0")

if __name__ == "__main__" and process == "main":
    main()
elif __name__ == "__main__":
    child = multiprocessing.get_context(process).Process(target=main)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


@pytest.mark.parametrize("process", ["main", "fork", "forkserver", "spawn"])
@pytest.mark.parametrize("ending", ["return", "return after an error at a prompt", "crash"])
def test_exit_delivers_what_is_queued_unless_it_is_a_crash(
    tmp_path, child_process, ending, process
):
    (script := tmp_path / "exiting.py").write_text(EXITING)
    job = os.environ | {"RANK": "1", "WORLD_SIZE": "2", "TRANSDUCT_RENDEZVOUS": str(tmp_path)}
    command = [sys.executable, script, ending, process]
    with child_process(command, env=job, stdout=subprocess.PIPE) as child:
        comm = transduct.Communicator(0, 2, tmp_path, timeout=60)
        if ending != "crash":
            comm.recv(received := np.zeros(1_000_000, int), 1)
            assert np.array_equal(received, np.arange(1_000_000))
        assert child.communicate(timeout=60)[0] == b"ran\n"
        assert child.returncode == (ending == "crash")


def test_a_forked_child_leaves_its_parents_work_alone():
    program = """
import multiprocessing, threading, numpy as np, transduct
comm, stream = transduct.Communicator(0, 1, "/alone with a child"), transduct.Stream()
failed, gate = transduct.Stream(), threading.Event()
failed.launch(lambda: int("unseen"))
failed.record().synchronize()
stream.launch(gate.wait)
with comm.group():
    comm.send(np.ones(1), 0, stream)
    comm.recv(received := np.zeros(1), 0, stream)
child = multiprocessing.get_context("fork").Process(target=int)
child.start()
child.join()
gate.set()
stream.synchronize()
assert child.exitcode == 0 and received == 1
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(b"ValueError: invalid literal") == 1
