"""Streams, threads, the machine, and the checks of scalar arguments."""
