"""The limit on chains of references, on which the grammar compilers recurse."""

from collections.abc import Callable, Iterable, Iterator

from shardline.gateway.text.errors import RequestError

MAX_CHAIN = 1000


def check_chains(start: str, links: Callable[[str], Iterable[str]], field: str) -> None:
    """`links` gives the names that a name refers to. One that closes a circle ends its chain."""
    lengths = {start: 0}  # of the longest chain from each name, as far as it is known
    path: dict[str, Iterator[str]] = {start: iter(links(start))}
    while path:
        name = next(reversed(path))
        for target in path[name]:
            if target not in lengths:
                lengths[target], path[target] = 0, iter(links(target))
                break
            if target not in path:
                lengths[name] = max(lengths[name], lengths[target] + 1)
        else:
            del path[name]
            if path:
                parent = next(reversed(path))
                lengths[parent] = max(lengths[parent], lengths[name] + 1)
    if lengths[start] > MAX_CHAIN:
        problem = f"a chain of {lengths[start]} references passes the limit of {MAX_CHAIN}"
        raise RequestError(field, problem)
