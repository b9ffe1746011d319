"""Finds the lines of a manifest whose text is not what was said."""
