"""What happens to queued work when a process ends with its communicator and streams open."""

import gc
import os
import subprocess
import sys
import weakref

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
    try:
        raise LookupError("which a forked child inherits, but is not its failure")
    except LookupError:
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
    if process == "main" and "prompt" in ending:
        command.insert(1, "-i")
    with child_process(command, env=job, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as child:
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
# Only a child that makes a stream runs our steps at its exit.
child = multiprocessing.get_context("fork").Process(target=transduct.Stream)
child.start()
child.join()
gate.set()
stream.synchronize()
assert child.exitcode == 0 and received == 1
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(b"ValueError: invalid literal") == 1


def test_a_communicator_and_its_makers_variables_need_no_garbage_collection():
    def make():
        array, comm = np.zeros(1), transduct.Communicator(0, 1, "/alone and dropped")
        return weakref.ref(array), weakref.ref(comm)

    gc.disable()
    try:
        assert all(reference() is None for reference in make())
    finally:
        gc.enable()


def test_a_childs_queued_call_can_still_use_a_queue():
    program = """
import multiprocessing, time, transduct
context = multiprocessing.get_context("fork")
results = context.Queue()

def main():
    global stream
    stream = transduct.Stream()
    results.put("first")
    stream.launch(lambda: time.sleep(0.2))
    stream.launch(lambda: results.put("last"))

context.Process(target=main).start()
assert [results.get(timeout=20), results.get(timeout=20)] == ["first", "last"]
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@pytest.mark.parametrize("order", ["stream = comm", "comm = stream"])
def test_a_child_that_crashes_does_not_wait_for_a_local_communicator(tmp_path, order):
    program = f"""
import multiprocessing, sys, numpy as np, transduct

def main():
    {order} = None  # This sets the order in which they are deleted.
    stream, comm = transduct.Stream(), transduct.Communicator(1, 2, sys.argv[1])
    comm.recv(np.zeros(1), 0, stream)
    raise KeyError

child = multiprocessing.get_context("fork").Process(target=main, daemon=True)
child.start()
comm = transduct.Communicator(0, 2, sys.argv[1])
child.join(20)
assert child.exitcode == 1
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=60)


def test_a_child_that_queued_nothing_gets_no_thread_of_ours():
    """Its own thread joins all the others, and ours would wait for that one."""
    program = """
import multiprocessing, threading, time, transduct
stream = transduct.Stream()

def join_all():
    time.sleep(0.3)
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()

def main():
    threading.Thread(target=join_all).start()

child = multiprocessing.get_context("fork").Process(target=main)
child.start()
child.join(20)
child.kill()
assert child.exitcode == 0
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
