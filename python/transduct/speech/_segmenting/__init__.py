"""Cuts a recording and its text into the lines of a manifest.

`segment` aligns the text. `layout` lists the words that were said, and `pauses` finds the place to
cut before each. `lines` checks the phrases between the pauses, and `packing` chooses the cuts.
"""
