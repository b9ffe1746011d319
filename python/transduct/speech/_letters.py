"""The letters of a text, by which words are compared, and the scripts that they belong to."""

import unicodedata


def letters(text: str) -> str:
    """The text's letters and digits, in lower case and without accents."""
    kept = "".join(filter(str.isalnum, text.casefold()))  # First, lest a sign turn into letters.
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", kept)))


def script_of(letter: str) -> str:
    """The first word of the letter's name in Unicode, which in every alphabet is the script's."""
    return unicodedata.name(letter, "?").partition(" ")[0]


def scripts_of(text: str) -> frozenset[str]:
    """The scripts of the text's letters, such as "LATIN"."""
    return frozenset(script_of(x) for x in set(text) if x.isalpha())
