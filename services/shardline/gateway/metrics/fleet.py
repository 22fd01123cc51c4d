"""The series that are read at a scrape, from a fleet's last reports."""

from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardline.fleet.status import FleetStatus

# Name, attribute of the status, and meaning. A name that ends in _total is a counter.
_FLEET = (
    ("requests_running", "running", "Sequences being computed."),
    ("requests_queued", "queued", "Sequences waiting for a place, or for a replica."),
    ("replays_total", "replays", "Times that a sequence was resumed after a failure."),
)
_REPLICA = (
    ("prompt_tokens_total", "counters.prompt_tokens", "Prompt tokens computed."),
    ("cached_tokens_total", "counters.cached_tokens", "Prompt tokens found in the prefix cache."),
    ("recomputed_tokens_total", "counters.recomputed_tokens", "Prompt tokens computed again."),
    ("generated_tokens_total", "counters.generated_tokens", "Tokens generated."),
    ("drafts_total", "counters.drafts", "Drafts verified."),
    ("draft_tokens_total", "counters.draft_tokens", "Tokens in those drafts."),
    ("accepted_tokens_total", "counters.accepted_tokens", "Drafted tokens that were kept."),
    ("steps_total", "counters.steps", "Steps run."),
    ("step_sequences_total", "counters.step_sequences", "Sequences, summed over steps."),
    ("pictures_total", "counters.pictures", "Pictures and tiles that the projector has encoded."),
    ("preemptions_total", "counters.preemptions", "Sequences set back for lack of KV pages."),
    ("kv_used_tokens", "load.kv_tokens", "KV cache that running sequences hold."),
    ("kv_capacity_tokens", "kv_capacity_tokens", "Size of the KV pool."),
    ("cache_snapshots", "load.snapshots", "Snapshots of recurrent state in the prefix cache."),
    ("engine_restarts_total", "engine_restarts", "Times that the engine was replaced."),
)
_TIER = (
    ("cache_hit_tokens_total", "hit_tokens", "Prompt tokens found in this tier."),
    ("cache_used_bytes", "used_bytes", "Cached pages and snapshots that no sequence holds."),
    ("cache_capacity_bytes", "capacity_bytes", "Size of the tier."),
)
_STAGE = (
    ("stage_busy_seconds_total", "busy_seconds", "Time spent computing."),
    ("stage_link_seconds_total", "link_seconds", "Time spent receiving and sending activations."),
    ("stage_steps_total", "steps", "Steps run."),
    ("stage_restarts_total", "restarts", "Times that the stage was replaced."),
    ("stage_memory_bytes", "memory_bytes", "Memory that the stage holds on its device."),
    ("stage_stalled_seconds", "stalled_seconds", "How long the pipeline has waited for the stage."),
)
_STAGE_LABELS = ("replica", "stage", "device")

Family = CounterMetricFamily | GaugeMetricFamily


class FleetCollector(Collector):
    def __init__(self, read_status: Callable[[], FleetStatus]) -> None:
        self._read_status = read_status

    def collect(self) -> Iterator[Metric]:
        status = self._read_status()
        yield from _own_series(status)
        yield from _llamacpp_series(status)


def _own_series(status: FleetStatus) -> Iterator[Family]:
    replicas = {(str(number),): replica for number, replica in enumerate(status.replicas)}
    stages = {
        (*labels, str(number), stage.device): stage
        for labels, replica in replicas.items()
        for number, stage in enumerate(replica.stages)
    }
    tiers = {(*labels, t.name): t for labels, replica in replicas.items() for t in replica.tiers}
    for table, names, owners in (
        (_FLEET, (), {(): status}),
        (_REPLICA, ("replica",), replicas),
        (_TIER, ("replica", "tier"), tiers),
        (_STAGE, _STAGE_LABELS, stages),
    ):
        for name, attribute, meaning in table:
            values = {labels: attrgetter(attribute)(owner) for labels, owner in owners.items()}
            yield family(f"shardline_{name}", meaning, values, names)

    placed = sum(replica.state != "stopped" for replica in status.replicas)
    ready = sum(replica.state == "ready" for replica in status.replicas)
    yield family("shardline_replicas", "Replicas placed.", {(): placed})
    yield family("shardline_replicas_ready", "Replicas that can serve.", {(): ready})
    scales = {
        labels: float(stage.launch_queues.removesuffix("x"))
        for labels, stage in stages.items()
        if stage.launch_queues
    }
    meaning = "Scale of a GPU stage's CUDA launch queues."
    yield family("shardline_stage_launch_queue_scale", meaning, scales, _STAGE_LABELS)


def _llamacpp_series(status: FleetStatus) -> Iterator[Family]:
    def total(attribute: str) -> float:
        return sum(map(attrgetter(attribute), status.replicas))  # type: ignore[no-any-return]

    def ratio(part: float, whole: float) -> float:
        return part / whole if whole else 0.0

    prompt, prompt_seconds = total("counters.prompt_tokens"), total("counters.prompt_seconds")
    made, made_seconds = total("counters.generated_tokens"), total("counters.decode_seconds")
    steps, kv_tokens = total("counters.steps"), total("load.kv_tokens")
    cached = total("counters.cached_tokens")
    longest = max((replica.counters.longest_sequence for replica in status.replicas), default=0)
    for name, meaning, value in (
        ("prompt_tokens_total", "Prompt tokens computed.", prompt),
        ("prompt_tokens_cached_total", "Prompt tokens found in the prefix cache.", cached),
        ("prompt_seconds_total", "Time spent on prompts.", prompt_seconds),
        ("tokens_predicted_total", "Tokens generated.", made),
        ("tokens_predicted_seconds_total", "Time spent generating.", made_seconds),
        ("spec_decode_num_drafts_total", "Drafts verified.", total("counters.drafts")),
        ("spec_decode_num_draft_tokens_total", "Tokens in drafts.", total("counters.draft_tokens")),
        (
            "spec_decode_num_accepted_tokens_total",
            "Of those, the ones kept.",
            total("counters.accepted_tokens"),
        ),
        ("n_decode_total", "Steps run.", steps),
        ("n_tokens_max", "Tokens in the longest sequence so far.", longest),
        ("prompt_tokens_seconds", "Mean prompt tokens per second.", ratio(prompt, prompt_seconds)),
        ("predicted_tokens_seconds", "Mean new tokens per second.", ratio(made, made_seconds)),
        ("requests_processing", "Sequences being computed.", status.running),
        ("requests_deferred", "Sequences waiting.", status.queued),
        (
            "n_busy_slots_per_decode",
            "Mean sequences in a step.",
            ratio(total("counters.step_sequences"), steps),
        ),
        ("kv_cache_tokens", "KV cache that running sequences hold.", kv_tokens),
        (
            "kv_cache_usage_ratio",
            "Share of the KV pools held.",
            ratio(kv_tokens, total("kv_capacity_tokens")),
        ),
    ):
        yield family(f"llamacpp:{name}", meaning, {(): value})
    places = zip_longest(
        *(each.counters.accepted_by_place for each in status.replicas), fillvalue=0
    )
    kept = {(str(place),): sum(counts) for place, counts in enumerate(places)}
    name = "llamacpp:spec_decode_num_accepted_tokens_per_pos_total"
    yield family(name, "Tokens kept at each place of a draft.", kept, ("position",))


def family(
    name: str, meaning: str, values: Mapping[Any, float], labels: tuple[str, ...] = ()
) -> Family:
    """`values` has a tuple of label values as each key."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    made = kind(name, meaning, labels=labels)
    for label_values, value in values.items():
        made.add_metric(label_values, value)
    return made
