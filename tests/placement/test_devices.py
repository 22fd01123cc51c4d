"""The inventory and the launch-queue policy, on fake sysfs and device trees with a fake NVML."""

import socket
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from shardline.worker.devices import interconnect
from shardline.worker.devices.inventory import take_inventory
from shardline.worker.devices.launch_queues import SCALES, VARIABLE, decide_launch_queues
from shardline.worker.devices.memory import system_memory

GIB = 1 << 30
UNSUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def card(uuid="GPU-a1", name="NVIDIA L4", capability=(8, 9), memory=None):
    memory = memory or SimpleNamespace(total=24 * GIB, free=20 * GIB)
    return {"UUID": uuid, "Name": name, "CudaComputeCapability": capability, "MemoryInfo": memory}


BARE_UUID = "0b7c52e1-33aa-5c10-8d41-6f2e9a7b1c04"
ORIN = card(BARE_UUID, "Orin (nvgpu)", (8, 7), UNSUPPORTED)
THOR = card(UNSUPPORTED, "NVIDIA Thor", capability=(11, 0), memory=UNSUPPORTED)
THREE = [card("GPU-a1"), card("GPU-b1"), card("GPU-b2")]


@pytest.fixture
def inventory(tmp_path, monkeypatch):
    """Takes the inventory of a tree of files. With no cards, starting NVML fails the test."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv(VARIABLE, raising=False)

    def answer(value):
        if isinstance(value, Exception):
            raise value
        return value

    def take(files, cards=None, with_gpus=True):
        write_tree(tmp_path, files)
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: answer(cards or AssertionError("NVML")))
        monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(cards))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda i: answer(cards[i]))
        for query in card():
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{query}", lambda c, q=query: answer(c[q]))
        return take_inventory(with_gpus, tmp_path)

    return take


def write_tree(root, files):
    """`files` is a list of `path` or `path=content`."""
    for file in files:
        name, _, content = file.partition("=")
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


@pytest.mark.parametrize(
    ("files", "cards", "expected"),
    [
        (["dev/nvidia0", "etc/nv_tegra_release"], [card()], "1x"),
        (["dev/nvidia0", "sys/devices/soc1/family=Tegra\n"], [card()], "1x"),
        (
            ["dev/nvidia0", "proc/device-tree/compatible=nvidia,p3701\0nvidia,tegra234"],
            [card()],
            "1x",
        ),
        (["dev/nvgpu/igpu0/ctrl"], [card()], "1x"),
        (["dev/nvidia0", "dev/nvmap"], [card()], "1x"),
        (["dev/nvidia0"], [ORIN], "1x"),
        (["dev/nvidia0"], [THOR], "1x"),
        (["dev/nvidia0", "sys/devices/soc0/soc_id=jep106:036b:0241"], [card()], "4x"),  # Grace
        (["dev/nvidia0", "dev/nvidia1", "dev/nvidia2"], THREE, "4x"),
    ],
)
def test_any_one_jetson_signal_keeps_queues_unscaled(inventory, files, cards, expected):
    node = inventory(files, cards)
    queues = decide_launch_queues("auto", 2, node.tegra, node.launch_queues)
    assert queues.scale == expected
    assert queues.scaled_by_auto == (expected == "4x") == ("Jetson" not in queues.reason)


def test_one_gpu_is_not_scaled():
    assert decide_launch_queues("auto", 1, None, None).scale == "1x"


@pytest.mark.parametrize("scale", SCALES)
def test_the_flag_beats_the_variable_which_beats_auto(inventory, monkeypatch, scale):
    monkeypatch.setenv(VARIABLE, scale)
    node = inventory(["dev/nvidia0"], [ORIN])
    by_variable = decide_launch_queues("auto", 2, node.tegra, node.launch_queues)
    by_flag = decide_launch_queues(scale, 2, node.tegra, "2x")
    for queues in (by_variable, by_flag):
        assert (queues.scale, queues.scaled_by_auto, queues.warning) == (scale, False, None)


@pytest.mark.parametrize("value", ["8x", "4", "4X"])
def test_a_value_that_the_driver_ignores_gets_a_warning(value):
    queues = decide_launch_queues("auto", 2, None, value)
    assert queues.scale == "1x" and f"{VARIABLE}={value}" in queues.warning


def test_nvml_is_left_alone_without_a_gpu_or_without_permission(inventory):
    assert inventory(["dev/nvidiactl", "dev/nvidia-uvm"]).gpus == ()
    assert inventory(["dev/nvidia0"], with_gpus=False).gpus == ()


def test_a_device_files_number_is_not_its_cuda_index(inventory):
    [gpu] = inventory(["dev/nvidia5", "dev/nvidiactl"], [card()]).gpus
    assert (gpu.device, gpu.free_bytes, gpu.problem) == ("CUDA0", 20 * GIB, None)


def test_a_jetsons_gpu_is_usable_without_a_memory_figure(inventory):
    [gpu] = inventory(["dev/nvidia0"], [ORIN]).gpus
    assert gpu.integrated and gpu.problem is None


@pytest.mark.parametrize("variable", ["0", f"GPU-{BARE_UUID[:8]}"])
def test_a_jetsons_gpu_can_be_named_as_cuda_names_it(inventory, monkeypatch, variable):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert len(inventory(["dev/nvidia0"], [ORIN]).gpus) == 1


def test_old_and_unreadable_gpus_keep_their_numbers(inventory):
    lost = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
    cards = [card(name="Tesla T4", capability=(7, 5)), lost, card()]
    old, unreadable, good = inventory(["dev/nvidia0"], cards).gpus
    assert old.name == "Tesla T4" and "sm_75" in old.problem
    assert "GPU is lost" in unreadable.problem
    assert (good.device, good.problem) == ("CUDA2", None)


def test_a_broken_driver_is_a_reason_and_no_crash(inventory):
    mismatch = pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    gpus = inventory(["dev/nvidia2", "dev/nvidia7"], mismatch).gpus
    assert ["NVML does not start" in gpu.problem for gpu in gpus] == [True, True]


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("", []),
        ("-1", []),
        ("2,0", ["GPU-b2", "GPU-a1"]),
        ("1,7,0", ["GPU-b1"]),
        ("GPU-a, GPU-b2", ["GPU-a1", "GPU-b2"]),
        ("GPU-b", []),
    ],
)
def test_visible_devices_choose_and_renumber(inventory, monkeypatch, variable, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    gpus = inventory(["dev/nvidia0"], THREE).gpus
    assert [(gpu.index, gpu.uuid) for gpu in gpus] == list(enumerate(expected))


@pytest.mark.parametrize(
    "files",
    [
        ["memory.max=1000", "memory.current=700", "memory.stat=active_file 150\ninactive_file 50"],
        [
            "memory/memory.limit_in_bytes=1000",
            "memory/memory.usage_in_bytes=700",
            "memory/memory.stat=inactive_file 1\ntotal_inactive_file 200",
        ],
    ],
)
def test_a_containers_limit_bounds_memory_and_file_cache_is_free(tmp_path, files):
    write_tree(tmp_path / "sys/fs/cgroup", files)
    assert system_memory(tmp_path) == (1000, 500)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", ["a/b/memory.max=1000\n", "a/b/memory.current=300\n"], (1000, 700)),
        ("0::/a/b", ["a/b/memory.max=max\n", "a/memory.max=1000"], (1000, 1000)),
        ("0::/a/b", ["a/b/memory.max=1000", "a/b/memory.high=800"], (800, 800)),
        ("0::/a", ["a/memory.high=800", "a/memory.current=900"], (800, 0)),
        # Others in the parent have taken most of it.
        ("0::/a/b", ["a/b/memory.max=500", "a/memory.max=900", "a/memory.current=700"], (500, 200)),
        ("0::/the/hosts:name", ["memory.max=1000", "other/memory.max=1"], (1000, 1000)),
        (
            "5:cpu,cpuacct:/c\n4:memory:/slurm/job/step\n0::/",
            ["memory/slurm/job/memory.limit_in_bytes=1000", "memory/c/memory.limit_in_bytes=1"],
            (1000, 1000),
        ),
    ],
)
def test_the_tightest_limit_on_the_cgroups_path_counts(tmp_path, groups, files, expected):
    write_tree(tmp_path, [f"proc/self/cgroup={groups}"])
    write_tree(tmp_path / "sys/fs/cgroup", files)
    assert system_memory(tmp_path) == expected


def test_nccl_is_a_choice_only_where_it_is_installed_and_no_jetson(tmp_path, monkeypatch):
    monkeypatch.setattr(interconnect, "_LIBRARY", "libnccl-of-this-test.so")
    assert "not installed" in interconnect.nccl_problem(tmp_path)
    write_tree(tmp_path, ["packages/nvidia/nccl/lib/libnccl-of-this-test.so"])
    monkeypatch.syspath_prepend(tmp_path / "packages")
    assert interconnect.nccl_problem(tmp_path) is None
    write_tree(tmp_path, ["etc/nv_tegra_release"])
    assert "Jetson" in interconnect.nccl_problem(tmp_path)


def test_nccl_takes_the_nodes_own_interface_unless_one_is_set(tmp_path, monkeypatch):
    def at(family, address):
        return [SimpleNamespace(family=family, address=address)]

    interfaces = {
        "eth0": at(socket.AF_INET, "192.0.2.1"),
        "eth1": at(socket.AF_INET, "10.0.0.1") + at(socket.AF_INET6, "fd00::1"),
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    for name in ("NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY"):
        monkeypatch.setenv(name, "")
    for ip, family in (("10.0.0.1", "AF_INET"), ("fd00::1", "AF_INET6")):
        expected = {"NCCL_SOCKET_IFNAME": "=eth1", "NCCL_SOCKET_FAMILY": family}
        assert interconnect.nccl_interface(ip) == expected
    write_tree(tmp_path, ["nccl.conf=# ours\nNCCL_SOCKET_IFNAME=ib0\n"])
    assert interconnect.nccl_interface("10.0.0.1") == {}
    write_tree(tmp_path, ["nccl.conf=#NCCL_SOCKET_IFNAME=ib0\nNCCL_SOCKET_FAMILY=AF_INET\n"])
    assert interconnect.nccl_interface("10.0.0.1") == {"NCCL_SOCKET_IFNAME": "=eth1"}
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    assert interconnect.nccl_interface("10.0.0.1") == {}
