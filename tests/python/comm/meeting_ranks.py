"""A rank that meets the others as its environment says, and swaps a number with each of them."""

import os

import numpy as np

import transduct

with transduct.Communicator(timeout=30) as comm:
    received = np.full((comm.size, 1), -1)
    with comm.group():
        for peer in range(comm.size):
            comm.send(np.array([comm.rank]), peer)
            comm.recv(received[peer], peer)
    assert received[:, 0].tolist() == list(range(comm.size))
    os.write(1, f"rank {comm.rank} of {comm.size}\n".encode())
