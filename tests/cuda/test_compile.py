"""Every kernel compiles for each supported GPU, with both major versions of NVRTC."""

import ctypes
import sysconfig
from dataclasses import replace
from inspect import getsource
from itertools import product
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Q

from shardline.kernels.batch import Limits
from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.compiler import Compiler, sources
from shardline.kernels.cuda.launch import Launch, Module
from shardline.kernels.cuda.moves import MOVES
from shardline.kernels.cuda.stack import CudaStack
from shardline.kernels.cuda.target import PORTABLE_SHARED_BYTES, Target
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.formats import NATIVE_TYPES
from shardline.model.checkpoint import Checkpoint
from shardline.model.drafter import has_block, open_drafter
from shardline.model.families import read_config
from shardline.model.shard import Shard
from tests.support.emulator import EmulatedDevice
from tests.support.hybrid import Hybrid
from tests.support.kept import kept_folder
from tests.support.models import write_model
from tests.support.stacks import open_bert, write_bert

TARGETS = {
    "sm_80": Target(80, 108, 163 << 10, False),
    "sm_87": Target(87, 16, PORTABLE_SHARED_BYTES, False),
    "sm_90": Target(90, 132, 227 << 10, True),
}
# Macros that choose between paths in the source. The others only set sizes.
SWITCHES = {"GATED", "ROUTED", "HALVES", "DECODE", "LATENT", "KEY_BITS", "ADDS", "SEVERAL"}
SWITCHES |= {"EXPERTS", "READ_ONCE"}
SWITCHES |= {"WINDOW", "SINKS", "BIASED", "GROUPS", "OUTER", "WHOLE_PICTURES", "DOWN"}


class Listener(EmulatedDevice):
    """Notes launches and runs none."""

    def __init__(self, target):
        super().__init__(target)
        self.launches = []

    def program(self, calls, graph=False):
        self.launches += [call for call in calls if isinstance(call, Launch)]
        return lambda: None


def launches_of(path, target, kv_type, pictures):
    device, checkpoint = Listener(target), Checkpoint.open(path)
    config = read_config(checkpoint)
    limits = Limits(512, 64, 4, 1, 64, kv_type, drafts=3, picture_parts=pictures)
    limits = replace(limits, whole_pictures=pictures > 0)
    backend = Hybrid(r"blk\.0\.ffn_down", "streamed", limits, config.hidden, device)
    drafter = open_drafter(checkpoint, config) if has_block(checkpoint, config) else None
    Shard(checkpoint, config, range(len(config.layers)), True, True, backend, drafter=drafter)
    if target.chains and kv_type == "f16":
        backend = CudaBackend(replace(limits, step_tokens=8), config.hidden, device)
        Shard(checkpoint, config, range(len(config.layers)), True, True, backend)
    return device.launches


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("models"), ("llama", "deepseek2", "qwen35moe")
    names += "gpt-oss", "gemma4-moe", "nemotron_h_moe", "lfm2"
    return [
        write_model(folder / name, name, kind=Q.Q4_0, mtp=name == "qwen35moe") for name in names
    ]


def paths_through_the_source(models, target):
    """Modules that between them have every file, and each of its switches both on and off."""
    chosen = {"moves": MOVES}
    plain = product(models, ("f16", "q8_0/q4_0", "q4_0/q8_0"), [0])
    seeing = ((path, "f16", 2) for path in models[::-1] if path.name in ("gpt-oss", "qwen35moe"))
    for path, kv_type, pictures in (*plain, *seeing):
        for launch in launches_of(path, target, kv_type, pictures):
            assert launch.shared_bytes <= target.shared_bytes
            file, macros = launch.module.file, dict(launch.module.macros)
            chosen.setdefault((file, macros.get("TOKENS")), launch.module)
            for name in SWITCHES & macros.keys():
                chosen.setdefault((file, name, macros[name]), launch.module)
    return list(dict.fromkeys(chosen.values()))


def nvrtc(major):
    found = sorted(Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/lib/libnvrtc.so.{major}"))
    if not found:
        pytest.skip(f"needs NVRTC {major}, from the nvrtc dependency group")
    for builtins in found[0].parent.glob(f"libnvrtc-builtins.so.{major}*"):
        ctypes.CDLL(str(builtins))
    return str(found[0])


@pytest.fixture(scope="module", params=TARGETS)
def launched(request, models):
    target = TARGETS[request.param]
    stacks = Listener(target)
    for size in (72, 128):  # a warp has two bands of queries, or one
        path = write_bert(models[0].with_name("bert"), width=size, heads=1, blocks=1)
        open_bert(path, lambda limits: CudaStack(limits, stacks))
    assert all(launch.shared_bytes <= target.shared_bytes for launch in stacks.launches)
    modules = [launch.module for launch in stacks.launches]
    return target, paths_through_the_source(models, target) + modules


@pytest.mark.parametrize("major", [12, 13])
def test_every_kernel_compiles(launched, major, caplog):
    (target, modules), cubins = launched, kept_folder("cubins", sources(), getsource(Compiler))
    compiler = Compiler(nvrtc(major), target, cubins)
    lacking = () if target.warpgroups else ("wide", "chain")
    files = {f for f in sources() if f.endswith(".cu") and not f.startswith(lacking)}
    assert {module.file for module in modules} == files
    formats = [Module.of("matrix.cu", FORMAT=kind.name) for kind in NATIVE_TYPES]
    for module in dict.fromkeys(modules + formats):
        assert compiler.cubin(module).startswith(b"\x7fELF")
    assert not caplog.messages


def test_products_that_would_run_one_by_one_are_reported(tmp_path, caplog):
    """Two types in one launch make the largest kernel. With 192 tokens, registers run out."""
    off = dict.fromkeys(["GATED", "ROUTED", "HALVES", "ADDS", "ACTIVATION", "BIASED"], 0)
    compiler = Compiler(nvrtc(13), TARGETS["sm_90"], tmp_path)
    for formats, tokens in ("Q4_K, Q6_K", Tuning.wide_most_tokens), ("Q4_K", 192):
        sizes = {"TOKENS": tokens, "AHEAD": 4, "SLOT_BYTES": 1728, "STAGES": 2}
        compiler.cubin(Module.of("wide_product.cu", FORMATS=formats, **off, **sizes))
    (message,) = caplog.messages
    assert "serialized" in message and "TOKENS 192" in message


def test_a_compiled_kernel_comes_from_the_cache(tmp_path):
    module = Module.of("rows.cu")
    Compiler(nvrtc(13), TARGETS["sm_90"], tmp_path).cubin(module)
    (cached,) = tmp_path.iterdir()
    cached.write_bytes(b"kept")
    assert Compiler(nvrtc(13), TARGETS["sm_90"], tmp_path).cubin(module) == b"kept"
    portable = replace(TARGETS["sm_90"], hopper=False)
    assert Compiler(nvrtc(13), portable, tmp_path).cubin(module) != b"kept"


def test_an_old_gpu_is_refused_by_name():
    with pytest.raises(RuntimeError, match=r"Tesla T4 \(sm_75\) is too old"):
        Target.of("Tesla T4", 75, 40, 64 << 10)


def test_the_portable_switch_gives_up_what_hopper_added(monkeypatch):
    assert Target.of("H100", 90, 132, 227 << 10).hopper
    monkeypatch.setenv("SHARDLINE_CUDA_PORTABLE", "1")
    assert Target.of("H100", 90, 132, 227 << 10) == Target(90, 132, 99 << 10, False)
