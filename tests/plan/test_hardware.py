import json
from types import SimpleNamespace

import pytest

from jaxlm.main import run_command
from jaxlm.plan.hardware import CARDS, GIB, hardware_of


@pytest.fixture
def plan(capsys):
    def run(*args):
        assert run_command(["plan", "--json", "--config=d1536_L16", "--config.data.train=synthetic", *args]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def gpu(kind, capability):
    stats = {"bytes_limit": 30 * GIB}
    return SimpleNamespace(
        platform="gpu", process_index=0, device_kind=kind, compute_capability=capability, memory_stats=lambda: stats
    )


@pytest.mark.parametrize(
    ("kind", "capability", "tflops", "terabytes", "has_fp8"),
    [
        ("NVIDIA H100 80GB HBM3", "9.0", 989.4, 3.35, True),
        ("NVIDIA H100 PCIe", "9.0", 756, 2.0, True),
        ("NVIDIA H200", "9.0", 989.4, 4.8, True),
        ("NVIDIA GH200 480GB", "9.0", 989.4, 4.0, True),
        ("NVIDIA B200", "10.0", 2250, 7.7, True),
        ("NVIDIA GB200", "10.0", 2500, 8.0, True),
        ("NVIDIA L40S", "8.9", 362.05, 0.864, True),
        ("NVIDIA A100-SXM4-40GB", "8.0", 312, 1.555, False),
        ("NVIDIA A100-SXM4-80GB", "8.0", 312, 2.0, False),
    ],
)
def test_a_run_finds_its_cards_dense_peak_by_the_devices_name(kind, capability, tflops, terabytes, has_fp8):
    hardware = hardware_of([gpu(kind, capability)] * 4)
    assert (hardware.peak_flops, hardware.bandwidth) == pytest.approx((tflops * 1e12, terabytes * 1e12))
    assert (hardware.has_fp8, hardware.gpus_per_host, hardware.usable_bytes) == (has_fp8, 4, 30 * GIB)


@pytest.mark.parametrize("kind", ["NVIDIA L40", "NVIDIA RTX A1000"])
def test_a_card_with_a_like_name_gets_no_peak(kind):
    assert hardware_of([gpu(kind, "8.6")]).peak_flops is None


def test_every_card_is_planned_and_they_rank_as_their_data_sheets_do(plan):
    plans = {name: plan(f"--hardware={name}", "--devices=1") for name in CARDS}
    by_time = sorted(plans, key=lambda name: plans[name]["estimate"]["step_seconds"])
    by_memory = sorted(plans, key=lambda name: plans[name]["memory_limit_bytes"])
    assert by_time[:5] == ["b200", "h200", "gh200", "h100", "a100"]
    assert by_memory == ["a100-40gb", "l40s", "h100", "a100", "gh200", "h200", "b200"]


def test_a_flag_replaces_one_figure_of_the_card_and_leaves_the_others(plan):
    card = plan("--hardware=l40s")
    changed = plan("--hardware=l40s", "--memory_gib=64", "--peak_tflops=181.025")
    assert changed["hardware_figures"] == card["hardware_figures"] | {"memory_gib": 64, "peak_tflops": 181.025}
    assert changed["memory_limit_bytes"] == pytest.approx(0.9 * 64 * GIB)
    before, after = (each["estimate"]["step_parts"] for each in (card, changed))
    assert after["products"] == pytest.approx(2 * before["products"])
    assert after["other_kernels"] == before["other_kernels"]


def test_the_network_counts_only_beyond_one_host(plan):
    def communication(*flags):
        return plan("--devices=8", *flags)["estimate"]["step_parts"]["communication"]

    assert communication("--network_gbps=100") == communication()
    slow, fast = (communication("--gpus_per_host=4", f"--network_gbps={rate}") for rate in (100, 200))
    assert slow == pytest.approx(2 * fast)


def test_the_default_number_of_devices_is_one_hosts(plan):
    assert [plan(flag)["devices"] for flag in ("--hardware=gh200", "--gpus_per_host=4")] == [1, 4]


@pytest.mark.long
def test_the_search_keeps_tensor_and_zero_groups_inside_a_host(plan):
    searched = plan("--devices=16", "--gpus_per_host=2", "--network_gbps=25", "--memory_gib=16", "--search")
    flags = {flag for option in searched["search"] for flag in option["flags"].split()}
    assert {flag for flag in flags if "zero_group" in flag or "tensor" in flag} <= {
        "--config.mesh.zero_group=2",
        "--config.mesh.tensor=2",
    }
    assert searched["config"]["mesh"] != plan("--devices=16", "--memory_gib=16", "--search")["config"]["mesh"]


def test_a_tensor_group_across_hosts_is_warned_of(plan):
    (warning,) = plan("--devices=8", "--gpus_per_host=2", "--config.mesh.tensor=4")["warnings"]
    assert "mesh.tensor (4) does not divide a host's 2 GPUs" in warning


@pytest.mark.parametrize(
    ("flag", "way_out"),
    [
        ("--hardware=rtx4090", "give --memory_gib and --peak_tflops"),
        ("--memory_gib=3", "whole memory of one GPU"),
        ("--memory_gib=80GB", "a number from 1"),
        ("--memory_gib=81559", "to 4096"),
        ("--peak_tflops=989e12", "to 100000"),
        ("--peak_tflops=nan", "a number from 1"),
        ("--gpus_per_host=2.5", "a whole number"),
        ("--network_gbps=0", "from 0.1"),
    ],
)
def test_a_bad_figure_is_refused_with_its_flag_and_a_way_out(flag, way_out, capsys):
    assert run_command(["plan", "--config=d1536_L16", flag]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert flag.partition("=")[0] in line
    assert way_out in line
