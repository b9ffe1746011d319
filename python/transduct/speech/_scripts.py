"""Which of a model's tokens lie outside a script, such as Latin."""

import re
from collections.abc import Iterable, Mapping

from transduct.speech._notices import require

_TAG = re.compile(r"<.+>")  # A token such as <hash> is not a word of any script.


def _letters_of(script: str) -> str:
    """The regex character class of a script. Raises ValueError if Unicode has no such script."""
    require("regex")
    import regex

    if isinstance(script, str) and regex.fullmatch(r"[A-Za-z][A-Za-z_ -]*", script):
        letters = rf"\p{{Script_Extensions={script}}}"
        try:
            regex.compile(letters)
            return letters
        except regex.error:
            pass
    raise ValueError(
        f"{script!r} is not one of Unicode's scripts, such as Latin, Cyrillic, Greek, Arabic or Han"
    )


def script_names(scripts: str | Iterable[str] | None) -> list[str]:
    """The names in a list, or in a str with commas. Raises ValueError for an unknown script."""
    if scripts is None:
        return []
    given = [scripts] if isinstance(scripts, str) else list(scripts)
    names = [name.strip() for item in given for name in str(item).split(",")]
    for name in names:
        _letters_of(name)
    return names


def tokens_outside(scripts: str | Iterable[str] | None, pieces: Mapping[int, str]) -> list[int]:
    """The tokens with a letter of another script. `pieces` has the text of each token."""
    names = script_names(scripts)
    if not names:
        return []
    import regex

    words = {token: piece for token, piece in pieces.items() if not _TAG.fullmatch(piece)}
    letters = "".join(x for x in set("".join(words.values())) if x.isalpha())
    for name in names:
        if not regex.search(_letters_of(name), letters):
            raise ValueError(f"the model has no letters of the script {name}")
    # A token that is only some bytes of a character decodes to the replacement mark.
    if sum("\ufffd" in piece for piece in words.values()) > 1:
        raise ValueError("the model spells in bytes, so it can't be kept to a script")
    # "Common" and "Inherited" have what all scripts share. A letter or mark outside is foreign.
    kept = "".join(map(_letters_of, [*names, "Common", "Inherited"]))
    foreign = regex.compile(rf"(?=[\p{{L}}\p{{M}}])[^{kept}]")
    return sorted(token for token, piece in words.items() if foreign.search(piece))
