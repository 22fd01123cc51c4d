"""Cutting a reply at its stop strings, at a cost per character that does not depend on them."""

from array import array
from collections.abc import Iterable

from shardline.gateway.text.checks import Check, carry_on

_CODE_BITS = 21
_STATE_BYTES = 128


class StopTable:
    """Aho and Corasick's automaton. A state is the start of a stop string, and 0 is nothing.

    Immutable once built, so all choices of a request share it.
    """

    def __init__(self, stops: Iterable[str], check: Check = carry_on) -> None:
        self.depths = array("i", [0])  # each state's length
        self.matches: dict[int, str] = {}  # the longest stop string that a state ends with
        self._edges: dict[int, int] = {}  # by state and character
        self._fallbacks = array("i", [0])  # the longest other state that a state ends with
        # Level by level, so that all shorter states are complete when one is added.
        growing = dict.fromkeys(filter(None, stops), 0)
        while growing:
            check()
            growing = {stop: self._extend(state, stop) for stop, state in growing.items()}
            growing = {stop: at for stop, at in growing.items() if self.depths[at] < len(stop)}

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        return _STATE_BYTES * len(self.depths)

    def step(self, state: int, character: str) -> int:
        code = ord(character)
        while (following := self._edges.get(state << _CODE_BITS | code)) is None and state:
            state = self._fallbacks[state]
        return following or 0

    def _extend(self, state: int, stop: str) -> int:
        depth = self.depths[state]
        edge = state << _CODE_BITS | ord(stop[depth])
        if edge not in self._edges:
            fallback = self.step(self._fallbacks[state], stop[depth]) if state else 0
            self._edges[edge] = len(self.depths)
            if fallback in self.matches:
                self.matches[len(self.depths)] = self.matches[fallback]
            self.depths.append(depth + 1)
            self._fallbacks.append(fallback)
        if depth + 1 == len(stop):
            self.matches[self._edges[edge]] = stop
        return self._edges[edge]


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may start one."""

    def __init__(self, table: StopTable) -> None:
        self.matched: str | None = None
        self._table = table
        self._state = 0
        self._held = ""

    def feed(self, text: str) -> str:
        table, state = self._table, self._state
        if not table.matches:
            return text
        for count, character in enumerate(text, 1):
            state = table.step(state, character)
            if state in table.matches:
                self.matched = table.matches[state]
                return (self.flush() + text[:count]).removesuffix(self.matched)
        text = self._held + text
        passed = len(text) - table.depths[state]
        self._state, self._held = state, text[passed:]
        return text[:passed]

    def flush(self) -> str:
        held, self._state, self._held = self._held, 0, ""
        return held
