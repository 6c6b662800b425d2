"""What `plan` counts for sparse models, against sums worked by hand, and their exchange as compiled for H100."""

import re

import pytest

import jaxlm
from jaxlm.config.devices import on_devices
from jaxlm.config.load import parse_config
from jaxlm.plan.collectives import count_collectives
from jaxlm.plan.compile import compile_for_h100
from jaxlm.plan.hardware import named_hardware
from jaxlm.plan.memory import local_sizes, micro_batch_bytes
from jaxlm.plan.size import flops_per_token
from jaxlm.plan.speed import time_parts
from tests.helpers import long_but_for, tiny


def shipped(name, devices, **changes):
    overrides = {key.replace("__", "."): value for key, value in changes.items()}
    return on_devices(parse_config(jaxlm.load_config(name, overrides)), devices)


def test_deepseeks_flops_and_gathered_weights_are_those_of_its_unlike_blocks():
    width, expert = 7168, 3 * 7168 * 2048
    attention = width * (1536 + 512 + 64) + 1536 * 128 * 192 + 512 * 128 * 256 + 128 * 128 * width
    dense, sparse = attention + 3 * width * 18_432, attention + width * 256 + (8 + 1) * expert
    matrices = 3 * dense + 58 * sparse + (sparse + 2 * width * width) + 2 * width * 129_280  # MTP runs the head again
    scores = 62 * 128 * (192 + 128) * 4096 // 2
    config = shipped("deepseek_v3", 1024, mesh__expert=64)
    assert flops_per_token(config) == 6 * (matrices + scores)
    assert local_sizes(config).largest_layer == pytest.approx(dense, rel=1e-3)  # a device has only 4 experts
    assert local_sizes(config).mtp == pytest.approx(sparse - 4 * expert + 2 * width * width, rel=1e-3)


def test_the_time_to_reach_experts_follows_the_routed_tokens_and_not_the_peers():
    def seconds(peers, top_k):
        config = shipped("olmoe_1b_7b", peers, mesh__expert=peers, mesh__zero=0, model__moe__top_k=top_k)
        return time_parts(config, named_hardware("h100"))["communication"]

    for peers in (2, 8):
        sent = 4 * 16 * (1024 * 4096 / peers) * 2 * 2048 * (1 - 1 / peers)  # four trips in each layer, for each k
        assert seconds(peers, 3) - seconds(peers, 2) == pytest.approx(sent / 360e9)


def test_an_exchange_by_all_gather_costs_the_memory_and_the_time_of_every_peers_rows():
    def cost(exchange):
        config = shipped("olmoe_1b_7b", 8, mesh__expert=8, train__micro_batch=1, model__moe__exchange=exchange)
        return micro_batch_bytes(config, "gpu", 9.0), time_parts(config, named_hardware("h100"))["communication"]

    (ragged_bytes, ragged_seconds), (gathered_bytes, gathered_seconds) = map(cost, ("ragged", "all_gather"))
    buffers = 8 * (2 * 8 * 4096) * 2048 * 2
    assert buffers / 2 < gathered_bytes - ragged_bytes <= buffers  # the fullest moment may be another
    more_rows = 2 * (7 * 8 + 7 * 16) - 4 * 7  # for each token, in a layer's four trips
    assert gathered_seconds - ragged_seconds == pytest.approx(16 * (1024 * 4096 / 8) * more_rows * 2 * 2048 / 360e9)


@pytest.mark.h100
@pytest.mark.parametrize(
    ("devices", "model", "mesh", "remat", "trips"),
    long_but_for(
        [
            (16, dict(layers=1), dict(expert=16), "full", 5),
            (8, dict(layers=2, scan_layers=True), dict(expert=4, zero=3), "selective", 5),
            (8, dict(layers=2), dict(expert=4, pipeline=2), "none", None),
        ],
        0,
    ),
)
def test_the_compiled_step_sends_each_assignments_row_and_no_more(devices, model, mesh, remat, trips):
    model = dict(width=128, moe=dict(experts=16, top_k=2, mlp_width=64, kernel="reference")) | model
    changes = dict(precision=dict(compute="bfloat16"), train=dict(remat=remat, global_batch=devices))
    config = on_devices(parse_config(tiny(model=model, mesh=mesh, **changes)), devices)
    hlo = compile_for_h100(config, devices).as_text()
    exchanges = re.findall(r"= (\S+) ragged-all-to-all\(", hlo)
    assert exchanges
    assert len(re.findall(r' ragged-all-to-all\(.*"is_sync":true', hlo)) == len(exchanges)
    assert not re.search(r"ragged-all-to-all-start\(|ROOT %ragged-all-to-all", hlo)
    assert not any(":S(" in shape for shape in exchanges)  # nor in a memory of its own
    if trips:
        row, gates = 2 * 128, 3 * 4
        assert count_collectives(hlo)["ragged-all-to-all"]["bytes"] == model["layers"] * 16 * 2 * (trips * row + gates)
