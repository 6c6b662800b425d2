"""Whole steps on a real GPU. Run them with `make gpu`."""

import jax
import numpy as np
import pytest

import jaxlm
from tests.helpers import assert_close, random_batch, stored_arrays, tiny

pytestmark = pytest.mark.gpu


def small(**changes):
    return tiny(model=dict(width=256, mlp_width=512), data=dict(seq_len=256), **changes)


@pytest.mark.parametrize(("compute", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
def test_the_gpus_gradients_match_a_cpus(compute, tolerance):
    def first_moments(config, devices):
        step = jax.jit(jaxlm.make_train_step(config, devices))
        return step(jaxlm.init_state(config, devices), random_batch(config))[0].opt_state["direction"].mu

    on_gpu = first_moments(small(precision=dict(compute=compute)), jax.devices())
    assert_close(on_gpu, first_moments(small(), jax.devices("cpu")[:1]), tolerance)


def test_a_deterministic_run_resumes_bit_for_bit(tmp_path):
    for folder, stop in (("whole", None), ("broken", 3), ("broken", None)):
        config = small(precision=dict(compute="bfloat16"), compiler=dict(deterministic=True), train=dict(stop_at=stop))
        jaxlm.train(config, tmp_path / folder)
    np.testing.assert_equal(stored_arrays(tmp_path / "broken", 6), stored_arrays(tmp_path / "whole", 6))
