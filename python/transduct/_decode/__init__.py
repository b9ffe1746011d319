"""Greedy and beam decoding, with hotwords and streaming."""
