"""The ragged all-to-all's stand-in for CPUs, and the offsets that the experts give it, against JAX's documentation."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.config.schema import CompilerConfig
from jaxlm.ops.experts.exchange import buffer_rows, may_overflow, plan_round, rounds_needed
from jaxlm.parallel.compiler import compiler_options
from jaxlm.parallel.ragged import cut_runs, reference_ragged_all_to_all
from jaxlm.plan.compile import WITHOUT_LIBRARIES, compile_for_h100, target_config
from jaxlm.plan.hardware import H100
from jaxlm.step.compile import abstract_batch
from jaxlm.step.state import StepPlan
from tests.helpers import long_but_for, tiny


def by_definition(operands, outputs, input_offsets, send_sizes, output_offsets, recv_sizes):
    """Each argument has a row for each device. It checks all that a GPU takes on trust."""
    results, written = np.array(outputs), np.zeros(np.shape(outputs)[:2], int)
    peers, runs = np.shape(send_sizes)
    each = runs // peers
    for sender, run in np.ndindex(peers, runs):
        receiver, size = run // each, send_sizes[sender][run]
        source, start = input_offsets[sender][run], output_offsets[sender][run]
        assert size == recv_sizes[receiver][sender * each + run % each] >= 0
        assert 0 <= source <= len(operands[sender]) - size
        assert 0 <= start <= len(results[receiver]) - size
        results[receiver, start : start + size] = operands[sender][source : source + size]
        written[receiver, start : start + size] += 1
    assert written.max() <= 1
    return results


def arguments(sent, received):
    return sent.starts, sent.sizes, sent.starts_at_peer, received.sizes


@functools.partial(jax.jit, static_argnums=(2, 3))
def every_devices_plan(loads, number, room, pieces):
    def plan(device):
        home, away, sizes = plan_round(loads, device, number, room)
        return cut_runs(home, pieces), cut_runs(away, pieces), sizes

    return jax.vmap(plan)(np.arange(len(loads)))


stand_in = jax.jit(jax.vmap(functools.partial(reference_ragged_all_to_all, axis_name="peers"), axis_name="peers"))


def test_the_stand_in_gives_the_example_in_jaxs_documentation():
    operands, outputs = np.array([[1, 2, 2], [3, 4, 0]])[..., None], np.full((2, 4, 1), 9)
    runs = np.array([[[0, 1], [0, 1]], [[1, 2], [1, 1]], [[0, 0], [1, 2]], [[1, 1], [2, 1]]])
    for function in (stand_in, by_definition):
        assert function(operands, outputs, *runs)[..., 0].tolist() == [[1, 3, 9, 9], [2, 2, 4, 9]]


@pytest.mark.parametrize(
    ("peers", "count", "top_k", "pieces"), long_but_for([(8, 24, 3, 1), (5, 5, 1, 4), (2, 6, 4, 3)], 1)
)
def test_every_assignment_reaches_its_expert_once_and_returns_to_its_place(peers, count, top_k, pieces):
    rng, tokens, local = np.random.default_rng(0), 7, count // peers
    room, seen = buffer_rows(tokens, top_k, count, peers), set()
    for skew in [0, 0.5, 1, 2, 4, 1000] * 3:  # at the last, all tokens choose alike
        leaning = skew * np.roll(np.arange(count), rng.integers(count)) / local
        chosen = np.argsort(rng.normal(size=(peers, tokens, count)) + leaning)[..., :top_k]
        experts = np.sort(chosen.reshape(peers, -1))
        rows = np.stack([experts, 1 + np.arange(experts.size).reshape(peers, -1)], -1)  # the expert, and a name
        loads = np.array([np.bincount(each, minlength=count) for each in experts])
        returned, rounds = np.zeros_like(rows), int(rounds_needed(loads, room))
        for number in range(rounds):
            home, away, sizes = jax.device_get(every_devices_plan(loads, number, room, pieces))
            there = (rows, np.zeros((peers, room, 2), int), *arguments(home, away))
            arrived = by_definition(*there)
            np.testing.assert_array_equal(stand_in(*there), arrived)
            assert sizes.sum() == np.count_nonzero(arrived[..., 1]) > 0
            for device, own in enumerate(sizes):
                assert (
                    arrived[device, : own.sum(), 0].tolist() == np.repeat(device * local + np.r_[:local], own).tolist()
                )
            returned += by_definition(arrived, np.zeros_like(rows), *arguments(away, home))
        np.testing.assert_array_equal(returned, rows)
        seen.add(rounds)
    assert min(seen) == 1
    assert (max(seen) > 2) == may_overflow(top_k, count, peers)


@pytest.mark.parametrize(("exchange", "is_ragged"), long_but_for([("auto", False), ("ragged", True)], 0))
def test_a_step_that_its_caller_compiles_needs_no_options_unless_it_asks_for_the_ragged_exchange(exchange, is_ragged):
    config = tiny(model=dict(layers=1, moe=dict(experts=2, exchange=exchange)), mesh=dict(expert=2))
    plan = StepPlan(parse_config(config), jax.devices())
    batch = abstract_batch(plan, ("inputs", "targets", "weights"))
    jaxpr = jax.make_jaxpr(jaxlm.make_eval_step(config))(plan.abstract_state(), batch)
    assert ("ragged_all_to_all[" in str(jaxpr)) == is_ragged


@pytest.mark.h100
def test_between_hosts_with_no_shared_nvlink_only_the_runs_travel():
    devices = topologies.get_topology_desc(platform="cuda", target_config=target_config(H100), topology="2x1x8").devices
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "peers"), jax.P("peers"))
    exchange = functools.partial(jax.lax.ragged_all_to_all, axis_name="peers")
    mapped = jax.shard_map(exchange, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)
    rows = jax.ShapeDtypeStruct((1024, 128), "bfloat16", sharding=sharding)
    runs = jax.ShapeDtypeStruct((16 * 16,), "int32", sharding=sharding)
    lowered = jax.jit(mapped).trace(rows, rows, *[runs] * 4).lower(lowering_platforms=("cuda",))
    hlo = lowered.compile(compiler_options(CompilerConfig(), "gpu") | WITHOUT_LIBRARIES).as_text()
    assert re.findall(r" ([a-z-]*all-(?:gather|to-all)[a-z-]*)\(", hlo) == ["ragged-all-to-all"]


@pytest.mark.long
@pytest.mark.h100
def test_the_exchange_by_all_gather_compiles_for_h100_with_no_ragged_all_to_all():
    moe = dict(experts=8, exchange="all_gather")
    config = tiny(model=dict(layers=1, attention_pattern="none", qk_norm=False, moe=moe), mesh=dict(expert=4))
    hlo = compile_for_h100(parse_config(config), 4).as_text()
    assert " all-gather" in hlo and "ragged-all-to-all(" not in hlo
