"""Cuts a recording and its text into the lines of a manifest."""
