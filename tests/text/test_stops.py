"""Stop strings, and the cost of text that a reply has to hold back."""

import random

import pytest

from shardline.gateway.text.parsing import reader
from shardline.gateway.text.parsing.reply import Markup, ReplyParser
from shardline.gateway.text.parsing.stops import StopStrings, StopTable
from shardline.gateway.text.tool_formats import QWEN_JSON
from tests.support.pieces import cut


def naive(text, stops):
    """What may be shown of `text`, and the stop string that ends it."""
    for end in range(len(text) + 1):
        if stop := max(filter(text[:end].endswith, stops), key=len, default=None):
            return text[: end - len(stop)], stop
    open_starts = (at for at in range(len(text)) for stop in stops if stop.startswith(text[at:]))
    return text[: next(open_starts, None)], None


def test_the_automaton_agrees_with_a_naive_search_after_every_piece():
    rng = random.Random(0)
    for _ in range(2000):
        letters = rng.choice(["ab", "abc", "a😀\0"])
        stops = [
            "".join(rng.choices(letters, k=rng.randint(1, 7))) for _ in range(rng.randrange(5))
        ]
        stopper, given, shown = StopStrings(StopTable(stops)), "", ""
        for piece in cut("".join(rng.choices(letters, k=20)), rng):
            given, shown = given + piece, shown + stopper.feed(piece)
            assert (shown, stopper.matched) == naive(given, stops), (given, stops)
            if stopper.matched:
                break
        else:
            assert shown + stopper.flush() == given


def test_a_character_takes_two_lookups_however_the_stop_strings_overlap():
    class Counting(dict):
        lookups = 0

        def get(self, key):
            self.lookups += 1
            return super().get(key)

    table = StopTable([*(f"ab{i}".ljust(64, "x") for i in range(255)), "a" * 1023 + "b"])
    table._edges = Counting(table._edges)
    stopper = StopStrings(table)
    assert "".join(map(stopper.feed, "a" * 3000 + "b")) == "a" * (3000 - 1023)
    assert table._edges.lookups <= 2 * 3001


@pytest.mark.parametrize("markup", [Markup("possible"), Markup(tool_format=QWEN_JSON)])
def test_white_space_that_is_held_back_is_not_scanned_again(monkeypatch, markup):
    lengths = []

    def spy(self, name, value):
        lengths.append(len(value) if name == "text" else 0)
        self.__dict__[name] = value

    monkeypatch.setattr(reader.Reader, "__setattr__", spy, raising=False)
    parser = ReplyParser(markup)
    for _ in range(1000):
        parser.feed("  ")
    assert max(lengths) == 2
    parser.feed("a", last=True)
    assert parser.take() == [("content", " " * 2000 + "a")]
