"""Places an encoder. Each replica is one stage, since such a model is small and has no cache."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from shardline.engine.placement.devices import Device, list_devices, main_gpu, named_gpu
from shardline.engine.placement.errors import DoesNotFitError, PlacementError, spell_bytes
from shardline.engine.placement.settings import PlacementSettings
from shardline.engine.plan import Plan, ReplicaPlan, StagePlan
from shardline.kernels.batch import Limits
from shardline.kernels.dry import DryCpu, DryGpu
from shardline.model.checkpoint import Checkpoint
from shardline.model.dry_run import encoder_bytes
from shardline.model.encoder.config import read_bert_config
from shardline.worker.devices.inventory import Inventory
from shardline.worker.devices.launch_queues import decide_launch_queues
from shardline.worker.devices.names import CPU

CPU_STEP_TOKENS, GPU_STEP_TOKENS = 512, 16384
RUNNING = 1024  # inputs in a step


@dataclass(frozen=True)
class EncoderPlanner:
    settings: PlacementSettings
    checkpoint: Checkpoint

    def place(self, nodes: Sequence[Inventory]) -> Plan:
        """Raises PlacementError."""
        notes: list[str] = []
        devices = self._devices(nodes, notes)
        teams = Counter(device.memory for device in devices if not device.is_gpu)
        replicas = [self._replica(device, teams[device.memory]) for device in devices]
        for memory in dict.fromkeys(device.memory for device in devices):
            sharers = (r for r, d in zip(replicas, devices, strict=True) if d.memory == memory)
            needed = sum(replica.stages[0].memory_bytes for replica in sharers)
            if needed > memory.free_bytes and self.settings.check_memory:
                raise DoesNotFitError(
                    f"{memory.label} is too full: {spell_bytes(needed)} are needed, and "
                    f"{spell_bytes(memory.free_bytes)} are free. A lower -c or -ub needs less."
                )
        return Plan(tuple(replicas), tuple(notes))

    def _devices(self, nodes: Sequence[Inventory], notes: list[str]) -> list[Device]:
        """One for each replica."""
        settings, (cpus, gpus) = self.settings, list_devices(nodes)
        if len(settings.devices) > 1 or settings.tensor_split:
            notes.append("An encoder is not split, so each replica runs on one device.")
        chosen: list[Device] = []
        if settings.needs_gpus:
            named = [named_gpu(gpus, name) for name in settings.devices if name != CPU]
            candidates = named or gpus
            if candidates and (index := settings.single_gpu) is not None:
                candidates = [main_gpu(candidates, index)]
            chosen = candidates if named else self._usable(candidates, notes)
        for gpu in chosen:
            if gpu.problem:
                raise PlacementError(f"{gpu.label} cannot be used: {gpu.problem}.")
        return list(islice(cycle(chosen or cpus), settings.replicas or len(chosen) or 1))

    def _usable(self, gpus: list[Device], notes: list[str]) -> list[Device]:
        """The freest first."""
        settings, usable = self.settings, []
        for gpu in sorted(gpus, key=lambda gpu: -gpu.memory.free_bytes):
            if gpu.problem:
                notes.append(f"Skipping {gpu.label}: {gpu.problem}.")
            else:
                usable.append(gpu)
        roomy = [
            gpu
            for gpu in usable
            if self._replica(gpu, 0).stages[0].memory_bytes + settings.margin_bytes
            <= gpu.memory.free_bytes
        ]
        insists = settings.gpu_only or settings.gpu_layers or not settings.check_memory
        if chosen := roomy or (usable if insists else []):
            return chosen
        if settings.gpu_only:
            reasons = " ".join(notes) or "None was found."
            raise PlacementError(f"-dev gpu needs a usable GPU. {reasons}")
        if gpus:
            notes.append("No GPU is usable and has room, so the model runs on the CPU.")
        return []

    def _replica(self, device: Device, teams: int) -> ReplicaPlan:
        """`teams` share a CPU's cores."""
        settings, config, node = self.settings, read_bert_config(self.checkpoint), device.node
        context = min(settings.pool_tokens or config.context, config.context)
        usual = settings.step_tokens or (GPU_STEP_TOKENS if device.is_gpu else CPU_STEP_TOKENS)
        usual, running = min(usual, settings.most_step_tokens or usual), settings.max_running
        limits = Limits(max(usual, context), 0, 0, running or RUNNING, context)
        threads = 1 if device.is_gpu else settings.threads or max(node.threads // teams, 1)
        dry = DryGpu() if device.is_gpu else DryCpu(threads)
        size = encoder_bytes(self.checkpoint, dry, limits.step_tokens)
        stage = StagePlan(CPU, range(config.stack.blocks), size, threads, node.node)
        if gpu := device.gpu:
            queues = decide_launch_queues(settings.launch_queues, 1, node.tegra, node.launch_queues)
            stage = replace(stage, device=gpu.device, gpu_uuid=gpu.uuid, launch_queues=queues)
        return ReplicaPlan((stage,), limits, shared_step_tokens=usual, encoder=True)
