"""What the commands show of devices, plans and model files."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from shardline.engine.placement.devices import list_devices
from shardline.engine.placement.errors import spell_bytes
from shardline.engine.plan import Plan, ReplicaPlan, StagePlan
from shardline.kernels.batch import PAGE_TOKENS
from shardline.model.checkpoint import Checkpoint
from shardline.model.costs import ModelCosts
from shardline.worker.devices.inventory import Inventory


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    # Names come from files and users, so they are not markup; and a pipe has no width.
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 1000
    console.print(table)


def device_lines(nodes: Sequence[Inventory]) -> Iterator[str]:
    """In the form of llama-server's `--list-devices`."""
    yield "Available devices:"
    cpus, gpus = list_devices(nodes)
    for device in (*gpus, *cpus):
        node, gpu = device.node, device.gpu
        name = gpu.name if gpu else f"{node.threads} threads"
        total = gpu.total_bytes if gpu and gpu.total_bytes else node.total_bytes
        details = [f"({total >> 20} MiB, {device.memory.free_bytes >> 20} MiB free)"]
        if device.problem:
            details = [f"(cannot be used: {device.problem})"]
        elif gpu and gpu.integrated:
            details.append("sharing system memory")
        if node.node:
            details.append(f"on {node.host}")
        yield f"  {device.name}: {name} {' '.join(details)}"


def why_no_gpu(nodes: Sequence[Inventory]) -> str | None:
    """The cause and the remedy, unless some GPU is usable."""
    _, gpus = list_devices(nodes)
    if not all(gpu.problem for gpu in gpus):
        return None
    visible = None if nodes[0].node else os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpus:
        cause = " ".join(f"{gpu.label}: {gpu.problem}." for gpu in gpus)
        cause += " Check that nvidia-smi works." * ("NVML" in cause)
    elif visible is not None:
        cause = (
            f"CUDA_VISIBLE_DEVICES is {visible!r}, which names no GPU here. Unset or correct it."
        )
    else:
        cause = (
            "No NVIDIA GPU was found. Install NVIDIA's driver, or give a container the GPU, "
            "as with `docker run --gpus all`."
        )
    return f"{cause} To use the CPU on purpose, give -dev none."


def print_plan(plan: Plan, nodes: Sequence[Inventory]) -> None:
    for index, replica in enumerate(plan.replicas):
        print(f"Replica {index}: {_capacity(replica)}\n")
        print_table(("Stage", "Device", "Layers", "Memory", "Runs with"), _stages(replica, nodes))
        print()
        for stage, kept in enumerate(map(_kept_on_host, replica.stages)):
            if kept:
                print(f"Stage {stage} keeps {kept}.")
        if replica.projector:
            print(f"The {_tower(replica)}.")
        if replica.tier_bytes:
            print(f"The {_tier(replica)}.")
    for note in plan.notes:
        print(note)


def plan_lines(plan: Plan, nodes: Sequence[Inventory]) -> Iterator[str]:
    """The same for the log."""
    for index, replica in enumerate(plan.replicas):
        yield f"Replica {index}: {_capacity(replica)}"
        rows = zip(_stages(replica, nodes), map(_kept_on_host, replica.stages), strict=True)
        for (stage, device, layers, memory, setting), kept in rows:
            yield f"  stage {stage}: {device}, layers {layers}, up to {memory}, {setting}"
            if kept:
                yield f"  stage {stage} keeps {kept}"
        if replica.projector:
            yield f"  the {_tower(replica)}"
        if replica.tier_bytes:
            yield f"  the {_tier(replica)}"


def spell_layers(stage: StagePlan, replica: ReplicaPlan) -> str:
    if replica.encoder:
        return "all"
    layers = [f"{stage.layers[0]}-{stage.layers[-1]}"] if stage.layers else []
    return " + ".join(layers + ["head"] * (stage is replica.stages[-1]))


def file_facts(checkpoint: Checkpoint) -> Iterator[tuple[str, object]]:
    """What any GGUF file can tell, whether or not it can be served."""
    architecture = checkpoint.get("general.architecture", str)
    parts = f" in {len(checkpoint.parts)} parts" if len(checkpoint.parts) > 1 else ""
    yield "File", checkpoint.path
    yield "Size", spell_bytes(checkpoint.size_bytes) + parts
    yield "Architecture", architecture
    yield "Parameters", f"{checkpoint.num_parameters:,}"
    for label, key in (
        ("Name", "general.name"),
        ("Layers", f"{architecture}.block_count"),
        ("Experts", f"{architecture}.expert_count"),
        ("Context", f"{architecture}.context_length"),
        ("Tokenizer", "tokenizer.ggml.model"),
        ("Pre-tokenizer", "tokenizer.ggml.pre"),
    ):
        if key in checkpoint.metadata:
            yield label, checkpoint.metadata[key]
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        sizes[tensor.type.name] += tensor.data.size
    yield "Types", ", ".join(f"{name} ({spell_bytes(size)})" for name, size in sizes.most_common())


def cost_facts(costs: ModelCosts) -> Iterator[tuple[str, object]]:
    token_bytes = sum(layer.page_bytes for layer in costs.layers) / PAGE_TOKENS
    yield "KV cache", f"{token_bytes / 1024:.1f} KiB per token"
    if costs.config.recurrent:
        yield "State", f"{spell_bytes(sum(layer.slot_bytes for layer in costs.layers))} per request"
    for widening in costs.widened:
        yield "Widened", f"{widening.type} to F16, for {spell_bytes(widening.extra_bytes)} more"


def print_facts(facts: Iterable[tuple[str, object]]) -> None:
    for label, value in facts:
        # A file's strings may hold anything, terminal controls included.
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
        print(f"{label + ':':<15}{text}")


def _capacity(replica: ReplicaPlan) -> str:
    limits = replica.limits
    if replica.encoder:
        return (
            f"an encoder, with inputs of up to {limits.context} tokens, "
            f"and {limits.step_tokens} tokens per step"
        )
    snapshots = f", {replica.spare_pages // (limits.snapshot_pages + 1)} state snapshots"
    usual = replica.usual_step_tokens
    wide = f" ({limits.step_tokens} for a prompt alone)" * (limits.step_tokens > usual)
    return (
        f"KV pool of {replica.pool_pages * PAGE_TOKENS} tokens ({limits.kv_type}), "
        f"context of {limits.context} per request, {replica.max_running} running at once, "
        f"{usual} tokens per step{wide}{snapshots * replica.recurrent}"
    )


def _tower(replica: ReplicaPlan) -> str:
    projector, stage = replica.projector, replica.stages[0]
    assert projector is not None
    return (
        f"projector {projector.path.name} takes {spell_bytes(stage.tower_bytes)} of stage 0, "
        f"on {stage.device if projector.offload else 'the CPU'}, "
        f"for up to {projector.most_rows} tokens at a time"
    )


def _tier(replica: ReplicaPlan) -> str:
    tokens = replica.limits.host_pages * PAGE_TOKENS
    size = f"{spell_bytes(replica.tier_bytes)} of host memory ({tokens} tokens)"
    return f"prefix cache takes up to {size} besides"


def _stages(replica: ReplicaPlan, nodes: Sequence[Inventory]) -> Iterator[tuple[object, ...]]:
    hosts = {node.node: node.host for node in nodes}
    for index, stage in enumerate(replica.stages):
        device = f"{stage.device} on {hosts[stage.node]}" if stage.node else stage.device
        layers = spell_layers(stage, replica)
        yield index, device, layers, spell_bytes(stage.memory_bytes), _setting(stage)


def _setting(stage: StagePlan) -> str:
    threads = f"{stage.threads} thread{'s' * (stage.threads > 1)}"
    if not (queues := stage.launch_queues):
        return threads
    setting = f"launch queues {queues.scale} ({queues.reason})"
    return f"{setting}, {threads}" if stage.host.matrices else setting


def _kept_on_host(stage: StagePlan) -> str | None:
    if not stage.host_bytes:
        return None
    return f"{spell_bytes(stage.host_bytes)} in host memory: {stage.on_host}"
