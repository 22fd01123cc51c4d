"""What an engine counts."""

import msgspec


class Counters(msgspec.Struct, array_like=True):
    """Totals over a replica's life."""

    steps: int = 0
    step_sequences: int = 0  # summed over steps
    prompt_tokens: int = 0  # computed, so not those from the cache; replays count again
    cached_tokens: int = 0  # taken from the prefix cache
    generated_tokens: int = 0
    # Time with a step in flight, shared between the two by the rows of each step.
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    preemptions: int = 0
    longest_sequence: int = 0  # tokens
    restored_tokens: int = 0  # those of `cached_tokens` that came from host memory
    recomputed_tokens: int = 0  # those of `prompt_tokens` that had been computed before
    drafts: int = 0  # verified
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_place: list[int] = []  # in the draft
    pictures: int = 0  # that the tower has encoded


class Load(msgspec.Struct, array_like=True):
    """The present."""

    running: int = 0
    waiting: int = 0
    kv_tokens: int = 0  # in pages that running requests hold; cached pages count as free
    # Pages that only the prefix cache holds, those of snapshots included.
    device_pages: int = 0
    host_pages: int = 0
    snapshots: int = 0


class StageCounters(msgspec.Struct, array_like=True):
    steps: int = 0
    busy_seconds: float = 0.0
    link_seconds: float = 0.0
    memory_bytes: int = 0
    stalled_seconds: float = 0.0


class Statistics(msgspec.Struct, array_like=True):
    """An engine starts from its predecessor's, so that totals never fall."""

    counters: Counters
    load: Load
    stages: list[StageCounters]
