"""Finding fixed strings in text that arrives in pieces, with one result however it was cut."""

from collections.abc import Sequence


def find_marker(text: str, markers: Sequence[str]) -> tuple[int, str | None]:
    """Where the marker that is completed first starts, and the marker. Of two, the longer wins.

    Without one, the place is where a marker may yet start, or else the end of the text.
    """
    found = [(at + len(marker), at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    if found:
        return min(found)[1:]
    hold = len(text)
    for marker in markers:
        at = text.find(marker[0], max(len(text) - len(marker) + 1, 0), hold)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, hold)
        if at >= 0:
            hold = at
    return hold, None
