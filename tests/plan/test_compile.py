"""The step as compiled for H100. These are counts, not times."""

import json
import re
import runpy

import pytest

import jaxlm
from benchmarks import compiled, large
from jaxlm.config.load import parse_config
from jaxlm.main import run_command
from jaxlm.plan import fit, summary
from jaxlm.plan.collectives import count_collectives
from jaxlm.plan.compile import compile_for_h100
from tests.helpers import long_but_for, python

pytestmark = pytest.mark.h100
# Tests that read the same compiled step run in the same process.
SHARING = {"yardstick": "d1536_L16", "zero2": "d2048_L21"}
IN_CI = ("yardstick", "d1536_L16", "quickstart", "fp8", "sequence")
CHECKS = compiled.CHECKS | large.AXES


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(
            name, marks=[pytest.mark.xdist_group(SHARING.get(name, name)), *[pytest.mark.long] * (name not in IN_CI)]
        )
        for name in CHECKS
    ],
)
def test_the_compiled_targets_hold(check, request):
    if check in ("yardstick", "experts"):
        request.getfixturevalue("shared")
    for name, value, low, high in CHECKS[check]():
        assert low <= value <= high, name


@pytest.mark.xdist_group("d2048_L21")
@pytest.mark.long
def test_our_count_of_collectives_agrees_with_the_yardsticks(shared):
    hlo = compiled.step("d2048_L21").hlo
    theirs = runpy.run_path(shared / "tools/hlo_cost.py")["Counter"](hlo).collectives
    assert {kind: count["bytes"] for kind, count in count_collectives(hlo).items()} == pytest.approx(theirs, abs=1e3)


@pytest.mark.parametrize("devices", long_but_for([1, 12, 512], 1))
def test_plan_compiles_for_any_number_of_devices_and_prints_json_alone(devices, tmp_path):
    sizes = ["--config.model.layers=1", f"--config.train.global_batch={4 * devices}", f"--devices={devices}"]
    hlo = tmp_path / "step.hlo"
    plan = json.loads(
        python("-m", "jaxlm", "plan", "--config=d1536_L16", *sizes, "--compile", "--json", "--hlo", hlo).stdout
    )
    assert plan["fits"]
    assert plan["memory_bytes"] == pytest.approx(plan["memory_bytes_by_formula"], rel=0.25)
    assert ("reduce-scatter" in plan["collectives"]) == (devices > 1)
    assert all(scope in hlo.read_text() for scope in ("attention", "mlp", "loss", "optimizer", "__cudnn$fmha"))


ONE_LAYER = ["--config=d1536_L16", "--config.model.layers=1", "--config.model.vocab_size=1024", "--devices=1"]


@pytest.fixture
def plan(capsys):
    def run(*args):
        assert run_command(["plan", "--json", "--config.data.train=synthetic", *args]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.long
def test_the_search_takes_the_next_layout_when_the_compiler_refuses_its_first(plan, monkeypatch):
    estimated_peak = fit.estimated_peak
    monkeypatch.setattr(fit, "estimated_peak", lambda *args: estimated_peak(*args) // 2)
    steps = []
    compile_step = summary.compile_step
    monkeypatch.setattr(summary, "compile_step", lambda *args: steps.append(compile_step(*args)) or steps[-1])
    answer = plan(*ONE_LAYER, "--memory_gib=10", "--search", "--compile")
    assert steps[0].peak > answer["memory_limit_bytes"] >= steps[-1].peak == answer["memory_bytes"]
    assert f"--config.train.micro_batch={answer['config']['train']['micro_batch']}" in answer["search"][0]["flags"]


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        "--config=mixtral_8x7b --config.model.layers=2 --devices=8 --memory_gib=24",
        "--config=llama3_8b --config.model.layers=4 --devices=8 --gpus_per_host=2 --network_gbps=10 --memory_gib=24",
        "--config=llama3_8b --config.model.layers=4 --devices=4 --hardware=l40s --memory_gib=24",
    ],
)
def test_the_formulas_choice_on_a_small_card_fits_by_the_compiler(plan, command):
    flags = plan(*command.split(), "--search")["search"][0]["flags"]
    assert plan(*command.split(), *flags.split(), "--compile")["fits"]


@pytest.mark.parametrize(
    ("card", "architecture", "is_packed"),
    long_but_for([("a100-40gb", "sm_80", False), ("l40s", "sm_89", False), ("b200", "sm_100", True)], 0),
)
def test_each_card_is_compiled_for_its_own_architecture(plan, card, architecture, is_packed, tmp_path):
    hlo = tmp_path / "step.hlo"
    answer = plan(*ONE_LAYER, f"--hardware={card}", "--config.data.isolate_documents", "--compile", f"--hlo={hlo}")
    assert answer["compiled_for"] == architecture
    assert bool(re.search(r'"max_seg_per_batch": ?32', hlo.read_text())) == is_packed
    assert answer["memory_parts"]["attention_workspace"] > 0
    assert fit.FORMULA_LOW <= answer["memory_bytes_by_formula"] / answer["memory_bytes"] <= fit.FORMULA_HIGH


def attention_calls(text):
    return [re.findall(rf'custom_call_target="__cudnn\$fmha\w*Softmax{end}"', text) for end in ("", "Backward")]


@pytest.mark.xdist_group("d1536_L16")
def test_d1536_compiles_for_8_h100_with_fused_attention_and_without_whole_logits():
    text = compiled.step("d1536_L16").hlo
    assert [len(calls) for calls in attention_calls(text)] == [16, 16]
    assert re.search(r"= \(*bf16\[.* reduce-scatter(-start)?\(", text)
    assert not re.search(r"\[(16384|4,4096),128256\]", text)


@pytest.mark.parametrize(("remat", "forward_calls"), [("selective", 2), ("full", 4)])
def test_only_full_recomputation_runs_attention_twice(remat, forward_calls):
    overrides = {"model.layers": 2, "model.kv_heads": 4, "train.remat": remat, "mesh.tensor": 2, "train.micro_batch": 8}
    text = compile_for_h100(parse_config(jaxlm.load_config("d1536_L16", overrides)), 8).as_text()
    assert [len(calls) for calls in attention_calls(text)] == [forward_calls, 2]


def test_isolated_documents_stay_on_cudnn_with_no_dense_mask():
    overrides = {"model.layers": 2, "data.isolate_documents": True, "data.reset_positions": True}
    text = compile_for_h100(parse_config(jaxlm.load_config("d1536_L16", overrides)), 8).as_text()
    assert [len(calls) for calls in attention_calls(text)] == [2, 2]
    assert len(re.findall(r'"max_seg_per_batch": ?32', text)) == 4
    assert not re.search(r"\[[\d,]*4096,4096\]", text)


@pytest.mark.parametrize("deterministic", [True, False])
def test_every_layers_backward_attention_is_marked_as_xla_will_mark_the_first(deterministic):
    overrides = {"model.layers": 2, "model.vocab_size": 1024, "data.seq_len": 256, "train.global_batch": 4}
    config = parse_config(jaxlm.load_config("d1536_L16", overrides | {"compiler.deterministic": deterministic}))
    text = compile_for_h100(config, 1).as_text()
    assert len(re.findall(r'SoftmaxBackward".*"force_deterministic": ?true', text)) == 2 * deterministic


def test_the_plan_extra_adds_no_traceback_to_training_on_a_cpu(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    result = python("-m", "jaxlm.main", "--config=quickstart", "--config.data.train=missing.txt", check=False)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
