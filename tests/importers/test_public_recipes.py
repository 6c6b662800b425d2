"""The published recipes, and public files of each framework."""

import json
import random

import numpy as np
import pytest

import jaxlm
from jaxlm.base.errors import ConfigError, DataError
from jaxlm.checkpoint.run_folder import config_json
from jaxlm.config.load import parse_config
from jaxlm.config.parse import flattened
from jaxlm.importers import sources
from jaxlm.importers.combine import combine, value_of
from jaxlm.importers.recipe import Recipe
from jaxlm.plan.size import count_parameters
from tests.helpers import long_but_for
from tests.importers.samples import imported, of_text
from tests.importers.test_import import damaged

# Each recipe: its shipped config, and the flags that say what it leaves open.
RECIPES = {
    "hubble_1b.yml": ("hubble_1b", ["--config.train.seed=0"]),  # runs of the shipped config have that seed
    "staged_adamw.txt": ("staged_adamw", ["--config=d1536_L16"]),
    "bert_large_phase2.json": ("bert_large_phase2:published", ["--config.train.init_from=runs/bert_large_phase1"]),
    "megatron_options.txt": ("megatron_defaults", ["--config.optimizer.lr=1e-3", "--config.train.global_batch=8"]),
}
REFUSED = {
    "deepspeed/bert-onebit-adam.json": "compressed moments",
    "deepspeed/bing-bert-lamb-64k.json": "block-sparse attention",
    "neox/125m-dmoe.yml": "Sinkhorn",
    "neox/125m-moe-deepspeed.yml": "dense MLP beside the experts",
    "neox/mamba-130m.yml": "not a transformer",
}
FACTS = {
    **{key: f"model.{key}" for key in ("layers", "width", "heads", "kv_heads", "head_dim")},
    **{
        "ffn_width": "model.mlp_width",
        "ffn_width_as_neox_builds_it": "model.mlp_width",
        "tied": "model.tie_embeddings",
    },
    **{"mlp_bias_as_neox_builds_it": "model.mlp_bias", "global_batch_sequences": "train.global_batch"},
    **{"peak_lr": "optimizer.lr", "train_steps": "train.steps", "zero_stage": "mesh.zero", "vocab": "model.vocab_size"},
}


def public(shared):
    folders = ("neox", "deepspeed", "hf", "megatron", "graphcore")
    for path in sorted(path for folder in folders for path in (shared / "configs" / folder).iterdir()):
        recipe = {"pretraining": ["--recipe=pretrain_large_512"], "squad": ["--recipe=squad_large_384"]}
        yield (
            f"{path.parent.name}/{path.name}",
            sorted(path.glob("*")) or [path],
            recipe.get(path.stem.rpartition("_")[2], []),
        )


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_imports_as_its_shipped_config(name, shared, tmp_path):
    shipped, flags = RECIPES[name]
    status, account, config = imported(tmp_path, shared / "recipes" / name, *flags)
    assert status == 0 and "unsupported" not in {each["status"] for each in account["keys"]}
    # A shipped config must run without an account at a tracker.
    tracker = {"trackers.wandb.project": "torch-bert"} if "bert" in name else {}
    ours, theirs = (
        flattened(config_json(each)) for each in (parse_config(jaxlm.load_config(shipped, tracker)), config)
    )
    assert ours == theirs


@pytest.mark.slow
def test_the_public_files_agree_with_their_known_values_or_name_the_reason(shared, tmp_path):
    expected, results = json.loads((shared / "configs/expected.json").read_text()), []
    for name, files, flags in public(shared):
        facts = expected.get(name, {})
        if "hf/" not in name and (vocab := facts.get("padded_vocab", facts.get("vocab"))):
            flags = [f"--config.model.vocab_size={vocab}"]
        flags += [f"--devices={64 if '1.4b' in name else 32}"] * ("pythia" in name)
        status, account, config = imported(tmp_path, *files, *flags)
        results.append(status == 0)
        if name in REFUSED:
            assert status == 2 and REFUSED[name] in account
            continue
        assert status == 0, account
        wanted = {ours: facts[theirs] for theirs, ours in FACTS.items() if theirs in facts}
        assert {key: value_of(config, key) for key in wanted} == wanted, name
        if size := facts.get("params", facts.get("params_pretraining_mlm_nsp")):
            assert count_parameters(config) == size, name
        assert ("TRAP" in str(facts)) == ("true width" in str(account["warnings"])), name
        if rates := facts.get("lr_at_scheduler_index"):
            ours = jaxlm.make_schedule(jaxlm.load_config(tmp_path / "out.py"))(np.array(list(map(int, rates))))
            np.testing.assert_allclose(ours, list(rates.values()), atol=1e-9)
    assert np.mean(results) >= 0.85


def test_neoxs_own_init_is_assumed_where_a_file_names_none(shared, tmp_path):
    _, account, _ = imported(tmp_path, shared / "configs/neox/llama2-7b.yml")
    assumed = {each["key"]: each["value"] for each in account["assumed"]}
    assert (assumed["model.init"], assumed["model.output_init"]) == ("normal", "scaled_normal")


def others(value):
    """Values that a person might put in its place."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2, value / 2, value * 7, value + 1, 0.5]
    return [[*value, *value[:1]], value[1:], [1, 2]] if isinstance(value, list) else [f"{value}x", 1]


@pytest.mark.slow
@pytest.mark.long
def test_each_mapped_key_changes_the_config_or_stops_the_import(shared, monkeypatch):
    def outcome(framework, entries):
        try:
            config, account = combine([Recipe(framework, entries, {}).translate()], None, {}, None)
        except (ConfigError, DataError):
            return None, []
        return (None if any(note.blocks for note in account.keys) else config), account.keys

    given = []
    monkeypatch.setattr(sources, "Recipe", lambda *args: given.append(args[:2]) or Recipe(*args))
    chosen = (
        "pythia-70m.yml",
        "multi-hubble-1b",
        "gpt2-scheduler.json",
        "mixtral-8x7b.yaml",
        "126m.yaml",
        "gpt_config.yaml",
    )
    for files in [[shared / "recipes" / name] for name in RECIPES] + [
        f for n, f, _ in public(shared) if n.endswith(chosen)
    ]:
        sources.read_sources(list(map(str, files)), None, {})
    unmoved, count = [], 0
    for framework, entries in given:
        config, notes = outcome(framework, entries)
        mapped = {note.key for note in notes if note.status == "mapped"}
        for i, entry in ((i, entry) for i, entry in enumerate(entries) if entry.key in mapped):
            changed = ([*entries[:i], entry._replace(value=x), *entries[i + 1 :]] for x in others(entry.value))
            unmoved += [str(entry)] * all(outcome(framework, each)[0] == config for each in changed)
            count += 1
    assert count > 300 and not unmoved


@pytest.mark.slow
@pytest.mark.parametrize("rounds", long_but_for([1, 3], 0))
def test_a_damaged_public_file_gives_an_import_or_a_refusal(rounds, shared, tmp_path):
    rng = random.Random(1)
    files = [(shared / "recipes" / name, []) for name in RECIPES] * 5 + [
        (f[0], flags) for _, f, flags in public(shared)
    ]
    assert {of_text(tmp_path, damaged(file.read_text(), rng), *flags)[0] for file, flags in files * rounds} == {0, 2}
