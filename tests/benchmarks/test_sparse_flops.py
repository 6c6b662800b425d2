"""The cost of dropless experts, as compiled for H100."""

import pytest

from benchmarks import compiled, sparse
from jaxlm.ops.grouped.kernels import mosaic_obstacle
from tests.helpers import long_but_for


@pytest.mark.h100
@pytest.mark.skipif(mosaic_obstacle("bfloat16", "gpu") is not None, reason="this JAX is too old for the kernel")
@pytest.mark.parametrize("check", long_but_for(list(compiled.DROPLESS), 2))
def test_dropless_experts_cost_little_more_than_k_need_and_never_wait_for_the_host(check, shared):
    for name, value, low, high in compiled.DROPLESS[check]():
        assert low <= value <= high, name


def test_only_a_loop_in_an_mlp_counts_as_a_wait():
    line = '  %while.1 = (s32[]) while(%tuple), condition=%a, body=%b, metadata={{op_name="jit(step)/jvp({})/while"}}'
    assert [sparse.host_waits(line.format(scope)) for scope in ("mlp", "loss")] == [1, 0]
