"""Which characters can stand for which."""

import unicodedata

# The ways to type one mark, with the typewriter's first, since models are trained on that.
_SINGLE_QUOTES = "'\u2019\u2018\u201a\u201b\u2039\u203a\u02bc\u00b4`"
DOUBLE_QUOTES = '"\u201d\u201c\u201e\u201f\u00ab\u00bb\u300c\u300d\u300e\u300f'
_DASHES = "-\u2010\u2011\u2012\u2013\u2014\u2015\u2212\u2e3a\u2e3b"
_MARKS = (_SINGLE_QUOTES, DOUBLE_QUOTES, _DASHES, ".\u3002", ",\u3001", "/\u2044\u2215")
_SAME_MARK = {mark: marks for marks in _MARKS for mark in marks}
_SAME_MARK |= dict.fromkeys(DOUBLE_QUOTES, DOUBLE_QUOTES + _SINGLE_QUOTES)

# Unicode's plain forms of these say something else: ten squared would become 102.
_MEANINGFUL_FORMS = ("<super>", "<sub>", "<fraction>", "<circle>", "<square>")
_JOINERS = "\u200c\u200d"  # They are invisible, but part of the spelling in Persian and Hindi.


def equivalents(character: str) -> list[str]:
    """Other ways to write the same, best first. A character that only guides layout has ""."""
    found = [*_SAME_MARK.get(character, ""), unicodedata.normalize("NFD", character)]
    if not unicodedata.decomposition(character).startswith(_MEANINGFUL_FORMS):
        plain = unicodedata.normalize("NFKC", character)  # Of ligatures, ellipses, wide letters...
        found += [plain, *_SAME_MARK.get(plain, "")]
    is_format = unicodedata.category(character) == "Cf" and character not in _JOINERS
    # The range is that of the variation selectors, which only choose a glyph.
    return [*found, ""] if is_format or "\ufe00" <= character <= "\ufe0f" else found


def _without_accents(character: str) -> str:
    """Unicode decomposes an acute accent, but only the name tells of a stroke or a hook."""
    base, has_addition, _ = unicodedata.name(character, "").partition(" WITH ")
    try:
        plain = unicodedata.lookup(base) if has_addition else character
    except KeyError:
        plain = character
    return "".join(x for x in unicodedata.normalize("NFKD", plain) if not unicodedata.combining(x))


def approximations(text: str) -> list[str]:
    """What is near to a character or a word but not the same, best first."""
    bare = "".join(str(unicodedata.decimal(x, _without_accents(x))) for x in text)
    return [text.lower(), text.upper(), bare, bare.lower(), bare.upper(), text.casefold()]
