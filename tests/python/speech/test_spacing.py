"""Numbers that the model wrote without a space, with the tokens and pauses that Parakeet gave."""

import numpy as np
import pytest

from transduct.speech._recognition.spacing import split_at_missing_spaces
from transduct.speech._recognition.survey import Survey
from transduct.speech._words import Token


@pytest.mark.parametrize(
    ("heard", "pauses", "wanted"),
    [
        ("1@7 8@9 .@13 1@15 6@16 .@20", [12, 14, 15], "18. 16."),
        ("ème@0 .@3 1@6 9@10", [4, 5, 6], "ème. 19"),  # The digit comes before its sound.
        ("1@2 2@4 R@11 9@19 0@24", [8, 9, 16, 17, 18], "12 R 90"),
        ("1@2 2@4 3@12", [7, 8, 9, 10], "12 3"),
        ("L@1 4@9 0@20 0@21 0@25", [8, 19], "L 4000"),
        ("M@1 P@3 3@5", [], "MP3"),
        ("1@1 0@2 th@6", [5, 6], "10th"),
        ("3@1 .@5 1@11 4@14", [9, 10], "3.14"),  # The pause follows the word "point",
        ("3@1 .@7 1@11 4@14", [5, 6], "3.14"),  # or comes before it.
        ("1@1 ,@6 2@12 0@14 0@15", [7, 8, 9, 10, 11], "1,200"),
        ("1@1 .@6 2@9 0@14 0@15", [7, 8], "1.200"),
        ("9@1 :@5 3@8 0@10", [6, 7], "9:30"),
    ],
)
def test_a_pause_parts_a_number_from_its_neighbour(heard, pauses, wanted):
    """Each token is TEXT@FRAME, and `pauses` are the frames without voice."""
    items = [item.split("@") for item in heard.split()]
    tokens = [Token(0, int(at), 2, 0.9, x, False, x.isalnum()) for x, at in items]
    voice = ~np.isin(np.arange(30), pauses)
    parts = split_at_missing_spaces(Survey(None, None, voice, voice, voice, 0.08), tokens)
    assert " ".join("".join(token.text for token in part) for part in parts) == wanted
