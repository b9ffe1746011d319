"""Spells text in a model's tokens, for labels, alignment and hotwords. It needs only Python."""
