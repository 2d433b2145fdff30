"""Which characters are highlighted, and how figures are put into words."""

from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixwatch._admin.page.diff import pieces
from prefixwatch._model.turn import Note, Verdict
from prefixwatch._report import wording
from prefixwatch._text.excerpt import difference, excerpt, split_excerpts

FILLER = " and the rest of a long prompt follows here." * 10


def excerpts(old, new):
    return excerpt(old, difference(old, new)), excerpt(new, difference(old, new))


def highlighted(old, new):
    return [tuple(piece) for piece in pieces(*excerpts(old, new)) if piece.changed]


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("It is 09:41:07.", "It is 09:41:52.", [("07", "52")]),
        ("cancel_order", "change_order", [("cancel_order", "change_order")]),
        ("Rules.\nWhen late", "Rules.\nBe kind.\nWhen late", [("", r"Be kind.\n")]),
        ("a b", "a  b", [("", " ")]),
        ("a b", "a\u00a0b", [(" ", r"\xa0")]),
        ("今天是星期一。", "今天是星期二。", [("一", "二")]),
        (
            "Monday, in the old town of Bergen",
            "Friday, in the old town of Turku",
            [("Monday", "Friday"), ("Bergen", "Turku")],
        ),
        (f"Be brief.{FILLER}A", f"Be very brief.{FILLER}B", [("", "very ")]),
        ("", "all new", [("", "all new")]),
    ],
)
def test_only_what_changed_is_highlighted(old, new, changes):
    assert highlighted(old, new) == changes


@given(*[st.text("ab \\n1<", max_size=60)] * 2)
def test_highlighting_neither_drops_nor_invents_a_character(before, after):
    assert ["".join(side) for side in split_excerpts(before, after)] == [before, after]
    cut = pieces(before, after)
    assert ("".join(piece.before for piece in cut), "".join(piece.after for piece in cut)) == (before, after)
    assert any(piece.changed for piece in cut) == (before != after)


def test_an_excerpt_is_short_however_long_the_text():
    before, after = excerpts("x" * 10**6 + "1" + "y" * 10**6, "x" * 10**6 + "2" + "y" * 10**6)
    assert (before, after) == tuple(f"…{'x' * 40}{digit}{'y' * 40}…" for digit in "12")


def test_rounding_hides_neither_a_loss_nor_a_bust():
    amounts = (None, 0, 0.00002, 0.0042, 0.027, 0.431, 1234.5)
    assert list(map(wording.dollars, amounts)) == [
        "unknown",
        "$0.00",
        "<$0.0001",
        "$0.0042",
        "$0.027",
        "$0.43",
        "$1,234.50",
    ]
    assert list(map(wording.percent, (None, 0, 0.5, 0.99999, 1))) == ["unknown", "0%", "50%", "99.9%", "100%"]


def test_every_verdict_and_note_has_its_words():
    assert set(wording.VERDICT_MEANINGS) == set(wording.VERDICT_STYLES) == set(get_args(Verdict))
    assert set(wording.NOTES) == set(get_args(Note))
