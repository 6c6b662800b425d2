import contextlib
import errno
import json
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint._src.serialization import limits, replica_slices

import jaxlm
from jaxlm.base.errors import RunError
from jaxlm.checkpoint import store as store_module
from jaxlm.checkpoint.integrity import has_optimizer, read_manifest, verify_checkpoint
from jaxlm.checkpoint.names import by_stored_name
from jaxlm.checkpoint.reading import OpenCheckpoint
from jaxlm.checkpoint.retention import is_save_due
from jaxlm.checkpoint.store import CheckpointStore
from jaxlm.checkpoint.stored_weights import StoredWeights
from jaxlm.config.load import parse_config
from jaxlm.config.schema import CheckpointConfig
from jaxlm.step.state import StepPlan
from tests.helpers import tiny

pytestmark = pytest.mark.oldest_jax


def state(value):
    return {"params": {"layers.0.weight": jnp.full((4, 4), value, jnp.float32)}, "step": jnp.int32(value)}


def saved(folder, steps, **config):
    store = CheckpointStore(folder, CheckpointConfig(**config))
    for step in steps:
        store.save(step, state(step), {"history": {"best_step": 2}})
    store.wait()
    return store


def test_retention_keeps_the_newest_and_the_extra_steps(tmp_path):
    assert saved(tmp_path / "a", [0, 1, 2, 9, 10], keep=2, extra_steps=(0, 1)).steps() == [0, 1, 9, 10]
    assert saved(tmp_path / "b", [1, 2, 3, 4], keep=None).steps() == [1, 2, 3, 4]


def test_every_nth_and_the_best_stay_too_and_older_ones_drop_their_optimizer(tmp_path):
    store = saved(tmp_path, range(1, 8), keep=2, keep_every=4, keep_best=True, keep_optimizer=1)
    assert {step: has_optimizer(verify_checkpoint(store.path(step))) for step in store.steps()} == {
        2: 0,
        4: 0,
        6: 0,
        7: 1,
    }
    assert [path.parts[-3] for path in store.folder.glob("*/state/optimizer")] == ["7"]


def test_a_share_of_the_run_is_a_share_of_its_tokens():
    ramp = dict(start=4, increment=12, samples=16)  # four steps of 4, then four of 16
    config = parse_config(tiny(train=dict(steps=8, ramp=ramp), checkpoint=dict(every=0, every_share=0.3)))
    assert [step for step in range(1, 9) if is_save_due(config, step)] == [5, 6, 8]


def test_a_save_holds_the_values_from_before_the_next_step_reused_their_memory(tmp_path):
    store, big = saved(tmp_path, []), {"params": {"weight": jnp.zeros(2**24)}, "step": jnp.int32(0)}
    store.save(1, big, {})
    big = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)(big)
    store.wait()
    assert not store.restore(1, big)["params"]["weight"].any()


@pytest.mark.parametrize("where", ["manifest", "arrays"])
@pytest.mark.parametrize("noticed_by", ["save", "wait"])
def test_a_full_disk_is_reported_and_the_only_good_checkpoint_stays(tmp_path, monkeypatch, where, noticed_by):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = saved(tmp_path, [1], keep=1)
    with monkeypatch.context() as patch:
        writers = {"manifest": (store_module, "write_manifest"), "arrays": (store.orbax._handler, "finalize")}
        patch.setattr(*writers[where], full)
        store.save(2, state(2), {})
        with pytest.raises(RunError, match=r"step 2 could not be saved.*No space left.*\n.*step 1 is whole"):
            store.save(3, state(3), {}) if noticed_by == "save" else store.wait()
    assert store.steps() == [1]
    chex.assert_trees_all_equal(saved(tmp_path, []).restore(1, state(0)), state(1))


def test_a_newer_format_or_lost_arrays_are_refused_by_name(tmp_path):
    store = saved(tmp_path, [1])
    (store.folder / "1/checkpoint.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(jaxlm.DataError, match=r"format 99.*Upgrade"):
        read_manifest(store.folder / "1")
    shutil.rmtree(store.folder / "1/state")
    with pytest.raises(jaxlm.DataError, match="checkpoints/1 cannot be read"):
        store.restore(1, state(0))


def test_a_save_holds_no_view_of_offloaded_state_which_the_next_step_overwrites(tmp_path, monkeypatch):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    on_host = jax.NamedSharding(mesh, jax.P("data"), memory_kind="pinned_host")
    moments = jax.jit(lambda x: jax.device_put(x + 1, on_host), out_shardings=on_host)(np.zeros(64, np.float32))
    transfer, to_write = replica_slices.transfer_arrays_to_host, []

    def watched(*args, **options):
        arrays = transfer(*args, **options)
        to_write.extend(each.data() for array in arrays for each in array.replica_slices)
        return arrays

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", watched)
    store = CheckpointStore(tmp_path, CheckpointConfig())
    store.save(1, state(1) | {"guard": {"losses": moments}}, {"history": {}})
    store.wait()
    assert sorted(x.size for x in to_write) == [1, 16, 32, 32]
    assert not any(np.shares_memory(x, shard.data) for x in to_write for shard in moments.addressable_shards)


@pytest.mark.parametrize(("elements", "gigabytes"), [(16, 1), (250_000_000, 2), (128_256 * 8192, 5)])
def test_a_restore_reads_little_more_at_once_than_its_largest_array(tmp_path, monkeypatch, elements, gigabytes):
    def watched(limit):
        allowed.append(limit)
        return limiter(limit)

    store, allowed, limiter = saved(tmp_path, [1]), [], limits.get_byte_limiter
    monkeypatch.setattr(limits, "get_byte_limiter", watched)
    wanted = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state(1))
    wanted["params"]["layers.0.weight"] = wanted["params"]["layers.0.weight"].update(shape=(4, elements // 4))
    with contextlib.suppress(jaxlm.DataError):  # the larger shapes are not what was saved
        store.read(1, by_stored_name(wanted))
    assert set(allowed) == {gigabytes * 10**9}


def test_differences_name_each_array_that_does_not_fit_and_a_restore_refuses_them(tmp_path):
    store = saved(tmp_path, [1])
    assert store.differences(1, state(0)) == []
    assert StoredWeights(OpenCheckpoint(store.path(1))).shapes() == {"layers.0.weight": (4, 4)}
    other = {"params": {"value.weight": jnp.zeros(2)}, "step": jnp.zeros(3)}
    assert store.differences(1, other) == [
        "params.value.weight is not in the checkpoint",
        "params.layers.0.weight is only in the checkpoint",
        "step is int32[] in the checkpoint, and float32[3] now",
    ]
    with pytest.raises(jaxlm.DataError, match=r"does not fit this run: params\.value\.weight is not in"):
        store.restore(1, other)


@pytest.mark.parametrize(
    ("optimizer", "of_a_matrix", "of_a_gain"),
    [
        (dict(), {"mu", "nu"}, {"mu", "nu"}),
        (dict(amsgrad=True), {"mu", "nu", "nu_max"}, {"mu", "nu", "nu_max"}),
        (dict(name="sgd"), set(), set()),
        (dict(name="sgd", momentum=0.9, layer_lr_decay=0.5), {"momentum"}, {"momentum"}),
        (dict(name="muon"), {"momentum"}, {"mu", "nu"}),
    ],
)
def test_the_built_in_optimizers_keep_format_1s_names(optimizer, of_a_matrix, of_a_gain):
    plan = StepPlan(parse_config(tiny(optimizer=optimizer)), jax.devices()[:1])
    names = {name for name in by_stored_name(plan.abstract_state()) if name.startswith("opt_state")}
    for weight, kinds in (("layers.1.mlp.up.weight", of_a_matrix), ("final_norm.gain", of_a_gain)):
        assert {name for name in names if name.endswith(weight)} == {f"opt_state.direction.{x}.{weight}" for x in kinds}
    assert {name for name in names if not name.endswith(tuple(plan.specs))} == {"opt_state.direction.updates"}


def test_a_field_with_no_stored_name_cannot_slip_into_the_format():
    with pytest.raises(LookupError, match=r"scaler\.renamed has no stored name"):
        by_stored_name({"scaler": {"renamed": jnp.int32(0)}})
