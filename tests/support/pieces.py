"""Text in pieces, as a stream delivers it."""


def cut(text, rng):
    ends = sorted(rng.sample(range(len(text) + 1), rng.randrange(len(text) + 1)))
    return [text[a:b] for a, b in zip([0, *ends], [*ends, len(text)], strict=True)]
