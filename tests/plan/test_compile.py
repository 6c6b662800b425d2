"""The step as compiled for H100. These are counts, not times."""

import re

import pytest

import jaxlm
from jaxlm.config.load import checked
from jaxlm.plan.compile import compile_for_h100

pytestmark = pytest.mark.h100


def attention_calls(text):
    return [re.findall(rf'custom_call_target="__cudnn\$fmha\w*Softmax{end}"', text) for end in ("", "Backward")]


def test_d1536_compiles_for_8_h100_with_fused_attention_and_without_whole_logits():
    text = compile_for_h100(checked(jaxlm.load_config("d1536_L16")), 8).as_text()
    assert [len(calls) for calls in attention_calls(text)] == [16, 16]
    assert re.search(r"= \(?bf16\[.* reduce-scatter(-start)?\(", text)
    assert not re.search(r"\[(16384|4,4096),128256\]", text)


@pytest.mark.parametrize(("remat", "forward_calls"), [("selective", 2), ("full", 4)])
def test_only_full_recomputation_runs_attention_twice(remat, forward_calls):
    overrides = {"model.layers": 2, "model.kv_heads": 4, "train.remat": remat, "mesh.tensor": 2, "train.micro_batch": 8}
    text = compile_for_h100(checked(jaxlm.load_config("d1536_L16", overrides)), 8).as_text()
    assert [len(calls) for calls in attention_calls(text)] == [forward_calls, 2]
