import json
import re

import jax
import pytest

import jaxlm
from jaxlm.config.files import shipped_names
from jaxlm.main import run_command
from tests.helpers import flags, tiny

# GPUs, parameters and steps, as the recipes publish them.
RECIPES = {
    "bert_large_phase2": (16, 336_226_108, 2_137),
    "d1152_L12": (8, 550_337_664, 44_317),
    "d1408_L15": (8, 837_007_744, 55_125),
    "d1536_L16": (8, 998_036_992, 38_014),
    "d1792_L18": (8, 1_384_584_448, 40_283),
    "d2048_L21": (8, 1_934_716_160, 56_477),
    "d2048_L21_16gpu": (16, 1_934_716_160, 47_064),
    "deepseek_v3": (1024, 671_026_419_200 + 11_610_068_224, 235_000),  # and its multi-token prediction
    "hubble_1b": (32, 1_179_486_208, 48_000),
    "llama3_8b": (8, 8_030_261_248, 40_000),
    "llama3_70b": (64, 70_553_706_496, 350_000),
    "mixtral_8x7b": (32, 46_702_792_704, 60_000),
    "moonlight_16b_a3b": (8, 15_960_110_208, 60_000),
    "olmoe_1b_7b": (8, 6_919_161_856, 60_000),
    "qwen3_30b_a3b": (16, 30_532_122_624, 60_000),
    "staged_adamw": (8, 998_036_992, 875_000),
}


@pytest.fixture
def plan(capsys):
    def run(*args):
        assert run_command(["plan", "--json", *args]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("name", sorted(set(shipped_names()) - {*RECIPES, "finetune", "small_squad", "small_vit"}))
def test_the_other_shipped_configs_are_planned_with_no_data_at_hand(plan, name):
    assert plan(f"--config={name}", "--devices=8")["fits"]


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_has_its_published_size_and_fits_its_gpus(plan, name):
    devices, parameters, steps = RECIPES[name]
    answer = plan(f"--config={name}", f"--devices={devices}")
    assert (answer["parameters"], answer["steps"], answer["fits"]) == (parameters, steps, True)


def test_flops_and_tokens_match_the_published_run_with_no_data_at_hand(plan):
    answer = plan("--config=d1536_L16", "--config.data.train=/not/here", "--config.data.tokenizer=/not/here")
    assert (round(answer["flops_per_token"] / 1e9, 3), answer["tokens"]) == (5.410, 4_982_571_008)


def test_the_count_is_that_of_the_real_state(plan):
    model = dict(tie_embeddings=True, qkv_bias=True)
    params = jaxlm.init_state(tiny(model=model)).params
    assert plan(*flags(model=model))["parameters"] == sum(x.size for x in jax.tree.leaves(params))


@pytest.mark.parametrize("change", ["--config.train.micro_batch=32", "--config.data.seq_len=131072"])
def test_a_run_that_does_not_fit_is_an_answer_with_flags_that_do(plan, change):
    command = ["--config=d2048_L21", "--devices=2", change]
    answer = plan(*command)
    assert not answer["fits"]
    assert answer["memory_bytes"] > answer["memory_limit_bytes"]
    assert plan(*command, *answer["advice"].removeprefix("It should fit with ").split())["fits"]


@pytest.mark.long
def test_fits_is_judged_against_the_users_memory_share(plan, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.2")
    assert not plan("--config=d1536_L16")["fits"]


@pytest.mark.slow
def test_the_search_ranks_layouts_that_fit_and_its_best_flags_give_its_plan(plan):
    command = ["--config=d2048_L21", "--devices=16", "--config.data.seq_len=32768"]
    searched = plan(*command, "--search")
    speeds = [option["tokens_per_second_per_device"] for option in searched["search"]]
    assert len(speeds) > 3
    assert speeds == sorted(speeds, reverse=True)
    assert all(option["memory_bytes"] <= searched["memory_limit_bytes"] for option in searched["search"])
    assert not plan(*command)["fits"]
    assert plan(*command, *searched.pop("search")[0]["flags"].split()) == searched


@pytest.mark.slow
def test_an_unset_micro_batch_is_the_largest_that_fits(plan):
    command = ["--config=staged_adamw", "--config.train.remat=none"]
    chosen = plan(*command, "--config.train.micro_batch=None")
    assert chosen["fits"]
    assert not plan(*command, f"--config.train.micro_batch={2 * chosen['config']['train']['micro_batch']}")["fits"]


def test_times_are_labelled_as_estimates_and_a_fallback_says_what_it_costs(capsys):
    assert run_command(["plan", "--config=d1536_L16", "--config.model.head_dim=100"]) == 0
    text = capsys.readouterr().out
    assert "GPU hours (an estimate)" in text
    assert re.search(r"falls back from cuDNN.*model.head_dim \(100\).*by an estimated \d+%", text)


def test_the_missing_plan_extra_is_named(monkeypatch, capsys):
    monkeypatch.setattr("jaxlm.plan.compile.has_cuda_plugin", lambda: False)
    assert run_command(["plan", "--config=d1536_L16", "--compile"]) == 2
    assert "[plan]" in capsys.readouterr().err


def test_plan_gives_each_sources_epochs_where_the_data_is_at_hand(plan, tmp_path):
    (tmp_path / "a.txt").write_text("a" * 164)
    mixture = [dict(name="here", path=str(tmp_path / "a.txt"), weight=3), dict(name="away", path="/not/here")]
    here, away = plan(*flags(data=dict(train="builtin", mixture=mixture)))["sources"]
    assert (here["samples"], here["epochs"], away["samples"], away["epochs"]) == (72, 7.2, 24, None)


@pytest.mark.parametrize(
    ("flags", "gibibytes"),
    [
        ([], 0.09),
        (["--config.compiler.deterministic"], 1.5),
        (["--config.compiler.deterministic", "--config.mesh.tensor=2", "--config.mesh.context=2"], 1.5 / 4),
        (["--config.model.attention=blocked"], 0),
        (["--config.model.head_dim=256", "--hardware=a100"], 0),  # which cuDNN does not take
    ],
)
def test_cudnns_workspace_is_counted_for_a_devices_own_heads(plan, flags, gibibytes):
    answer = plan("--config=d1536_L16", "--config.data.train=synthetic", *flags)
    assert answer["memory_parts"]["attention_workspace"] / 2**30 == pytest.approx(gibibytes, abs=0.01)
