"""The planner counts a vision tower, and places an encoder."""

import weakref
from dataclasses import replace
from functools import partial

import pytest

from shardline.engine.placement import footprint
from shardline.engine.placement.encoder import EncoderPlanner
from shardline.engine.placement.errors import PlacementError
from shardline.engine.placement.footprint import Assignment, Footprint
from shardline.engine.placement.planner import Planner
from shardline.engine.placement.settings import PlacementSettings
from shardline.kernels.cpu.backend import CpuBackend
from shardline.kernels.cpu.stack import CpuStack
from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.stack import CudaStack
from shardline.kernels.dry import DryGpu
from shardline.model.checkpoint import Checkpoint
from shardline.model.costs import model_costs
from shardline.model.encoder.bert import Bert
from shardline.model.encoder.config import read_bert_config
from shardline.model.errors import ModelError
from shardline.model.families import read_config
from shardline.model.projector import open_projector
from tests.placement.test_footprint import CPU, GPU, LIMITS, WatchedDevice, WatchedLibrary, load
from tests.support.emulator import TARGET
from tests.support.machines import GIB, machine
from tests.support.models import write_model
from tests.support.stacks import write_bert, write_tower

every_device = pytest.mark.parametrize("device", [CPU, GPU], ids=["cpu", "emulated"])


class LastingLibrary(WatchedLibrary):
    """A stack's matrices pass through memory that is freed again as they load."""

    def reserve(self, size, dense=False):
        data = super().reserve(size, dense)
        weakref.finalize(data, lambda: setattr(self, "allocated", self.allocated - size))
        return data


def pair(folder, architecture, tower, most_rows=64, output=256, **options):
    file = Checkpoint.open(write_model(folder / "model", architecture))
    mmproj, config = (
        write_tower(folder / "mmproj", tower, output=output, **options),
        read_config(file),
    )
    return file, model_costs(file, config), open_projector(mmproj, config, most_rows)


def makers(device):
    """What counts allocations, and makers of a back end and of a stack that use it."""
    if device.is_gpu:
        watched = WatchedDevice()
        return watched, *(partial(kind, device=watched) for kind in (CudaBackend, CudaStack))
    watched = LastingLibrary()
    return watched, *(partial(kind, threads=3, library=watched) for kind in (CpuBackend, CpuStack))


@every_device
@pytest.mark.parametrize("family", ["qwen3vl", "gemma3"])
def test_the_prediction_is_the_allocation(device, family, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuBackend, "slab_bytes", 0)
    monkeypatch.setattr(footprint, "DryGpu", partial(DryGpu, TARGET))
    file, costs, projector = pair(tmp_path, family, family)
    limits = replace(LIMITS["f16"], picture_parts=projector.parts, whole_pictures=projector.whole)
    stage = Assignment(device, range(len(costs.layers)), True, True)
    watched, make, make_stack = makers(device)
    _held = load(file, limits, stage, make), projector.load(make_stack, lambda *_: None)
    rows = 4 * 256 * projector.parts * (projector.held_rows + limits.step_tokens)
    prediction = Footprint(costs, limits, projector=projector)
    assert prediction.host_bytes(stage) == rows * device.is_gpu
    assert prediction.held_bytes(stage) + prediction.host_bytes(stage) == watched.allocated + rows


def test_the_tower_is_the_first_stage_s_and_may_stay_on_its_cpu(tmp_path):
    _, costs, projector = pair(tmp_path, "qwen3vl", "qwen3vl")

    def stages(projector):
        sizes = {"pool_tokens": 1024, "step_tokens": 128, "max_running": 2}
        settings = PlacementSettings(("CUDA0", "CUDA1"), projector=projector, **sizes)
        return Planner(settings, costs).place([machine(24, 24)]).replicas[0].stages

    (offloaded, second), (beside, _) = stages(projector), stages(replace(projector, offload=False))
    assert offloaded.tower_bytes > offloaded.host_bytes > 0 == second.tower_bytes
    assert offloaded.memory_bytes - beside.memory_bytes == (
        offloaded.tower_bytes - offloaded.host_bytes
    )
    assert beside.host_bytes == beside.tower_bytes and "vision tower" in beside.on_host
    assert (offloaded.threads, beside.threads) == (1, 16)


def test_a_card_too_small_for_the_tower_is_told_of_the_flag(tmp_path):
    _, costs, projector = pair(tmp_path, "qwen3vl", "qwen3vl", 4096, ffn=16384)
    with pytest.raises(PlacementError, match="--no-mmproj-offload"):
        Planner(PlacementSettings(("CUDA0",), projector=projector), costs).place([machine(1)])


def test_a_step_has_room_for_a_whole_picture_beside_all_decodes(tmp_path):
    _, costs, projector = pair(tmp_path, "gemma3", "gemma3")
    settings = PlacementSettings(step_tokens=4, max_running=4, projector=projector)
    assert Planner(settings, costs).place([machine()]).replicas[0].limits.step_tokens == 4 + 9


@pytest.mark.parametrize(
    ("architecture", "tower", "output", "cause"),
    [
        ("gemma3", "gemma3", 128, "its rows have 128 values, and the model's have 256"),
        ("qwen3", "qwen3vl", 256, "qwen3vl_merger, does not go with this qwen3 model"),
        ("qwen35", "idefics3", 256, "idefics3, does not go with this qwen35 model"),
    ],
)
def test_another_model_s_projector_is_refused(architecture, tower, output, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        pair(tmp_path, architecture, tower, output=output)


def test_a_stage_refuses_a_projector_that_has_been_replaced(tmp_path):
    *_, projector = pair(tmp_path, "gemma3", "gemma3")
    write_tower(tmp_path / "other", "gemma3", output=256, blocks=2).replace(projector.path)
    with pytest.raises(ModelError, match="mmproj"):
        projector.load(partial(CpuStack, threads=1), lambda *_: None)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return Checkpoint.open(write_bert(tmp_path_factory.mktemp("bert") / "m.gguf"))


@every_device
def test_an_encoder_s_prediction_is_its_allocation(bert, device):
    settings = PlacementSettings((device.name,))
    (replica,) = EncoderPlanner(settings, bert).place([device.node]).replicas
    watched, _, make = makers(device)
    _held = Bert(bert, read_bert_config(bert), make, replica.limits.step_tokens)
    assert replica.stages[0].memory_bytes == watched.allocated
    assert (replica.encoder, replica.limits.pages, replica.limits.context) == (True, 0, 320)


@pytest.mark.parametrize(
    ("settings", "gpus", "devices"),
    [
        ({}, (), ["CPU"]),
        ({}, (8, 24), ["CUDA1"]),
        ({}, (0.5,), ["CPU"]),
        ({"gpu_layers": 0}, (24,), ["CPU"]),
        ({"single_gpu": 0}, (8, 24), ["CUDA0"]),
        ({"devices": ("CPU", "CUDA0")}, (8, 24), ["CUDA0"]),
        ({"replicas": None}, (24, 0.5, 24), ["CUDA0", "CUDA2"]),
        ({"replicas": 2}, (), ["CPU", "CPU"]),
    ],
)
def test_where_an_encoder_goes(bert, settings, gpus, devices):
    plan = EncoderPlanner(PlacementSettings(**settings), bert).place([machine(*gpus)])
    assert [stage.device for replica in plan.replicas for stage in replica.stages] == devices


@pytest.mark.parametrize(
    ("settings", "node", "cause"),
    [
        ({"gpu_only": True}, machine(), "-dev gpu needs a usable GPU"),
        ({"devices": ("CUDA1",)}, machine(24), "There is no CUDA1"),
        ({"devices": ("CUDA0",)}, machine(0.5), r"CUDA0 \(Card\) is too full"),
        ({}, machine(memory=1000 / GIB), "System memory is too full"),
    ],
)
def test_an_encoder_without_a_place(bert, settings, node, cause):
    with pytest.raises(PlacementError, match=cause):
        EncoderPlanner(PlacementSettings(**settings), bert).place([node])
