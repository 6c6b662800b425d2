"""Models that cross between jaxlm and transformers, in both directions."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxlm
from jaxlm.data.chat.conversation import Conversation
from jaxlm.data.chat.encoder import ChatEncoder
from jaxlm.data.tokenize.tokenizer import load_tokenizer
from jaxlm.hf.export import export
from jaxlm.hf.files import weight_files
from jaxlm.hf.weights import BUFFERS
from jaxlm.main import run_command
from jaxlm.pretrained.open import open_model
from tests.families import (
    NEWER,
    OPTIONS,
    config_of,
    exported,
    logits_of,
    random_model,
    their_greedy,
    their_logits,
    theirs,
    weights_of,
    write_tasks,
)
from tests.helpers import assert_close, long_but_for, moment, take_steps, tiny

pytestmark = pytest.mark.oracle

TOKENS = np.random.default_rng(0).integers(256, size=(2, 40))
SIZES = dict(vocab_size=300, hidden_size=48, num_hidden_layers=3, num_attention_heads=6, initializer_range=0.2)
GROUPED = dict(num_key_value_heads=2, intermediate_size=56)
LLAMA3 = dict(rope_type="llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=3.0, rope_theta=300.0)
THEIRS = {
    "llama": dict(rope_parameters=LLAMA3 | dict(original_max_position_embeddings=32), **GROUPED),
    "mistral": dict(sliding_window=9, head_dim=10, **GROUPED),
    "mixtral": dict(num_local_experts=5, num_experts_per_tok=2, **GROUPED),
    "qwen2": dict(use_sliding_window=True, sliding_window=6, max_window_layers=2, tie_word_embeddings=True, **GROUPED),
    "qwen3": dict(head_dim=16, attention_bias=True, hidden_act="relu", **GROUPED),
    "gpt_neox": dict(use_parallel_residual=False, intermediate_size=56, hidden_act="gelu_fast"),
    "gpt2": dict(n_inner=56, tie_word_embeddings=False),
}


def generated(capsys, *flags):
    capsys.readouterr()
    assert run_command(["generate", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("kind", long_but_for(THEIRS, 0, 2, 5))
def test_their_random_model_gives_their_logits_and_is_exported_as_it_came(kind, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES, **THEIRS[kind])
    )
    for vector in (p for p in model.parameters() if p.ndim == 1):
        vector.data += 0.2 * torch.randn_like(vector)
    model.eval().save_pretrained(tmp_path / "in", max_shard_size="60KB")
    assert_close(logits_of(tmp_path / "in", TOKENS), their_logits(model, TOKENS), 1e-4)
    export(open_model(str(tmp_path / "in")), tmp_path / "out", "float32")
    back = theirs(tmp_path / "out")
    np.testing.assert_equal(*({name: x.numpy() for name, x in m.state_dict().items()} for m in (back, model)))
    assert_close(their_logits(back, TOKENS), their_logits(model, TOKENS), 1e-5)


@pytest.mark.parametrize("kind", long_but_for(OPTIONS | NEWER, 3, 6))
def test_our_random_model_gives_our_logits_and_continuations_there(kind, tmp_path, capsys):
    model = theirs(folder := exported(kind, tmp_path / "out"))
    assert_close(logits_of(folder, TOKENS), their_logits(model, TOKENS), 1e-4)
    ours = generated(capsys, f"--model={folder}", "--prompt=The miller paints", "--max_tokens=20")
    assert ours["token_ids"] == their_greedy(model, list(b"The miller paints"), 20)


@pytest.mark.parametrize("tied", long_but_for([False, True], 1))
def test_a_resumed_run_exports_with_its_tokenizer_and_template(tied, corpus, tmp_path):
    import transformers

    for stop in (3, None):
        changes = dict(model=dict(tie_embeddings=tied), data=dict(train=corpus, tokenizer="bytes"))
        jaxlm.train(config_of("qwen3", train=dict(stop_at=stop), **changes), tmp_path / "run")
    assert run_command(["export", f"--model={tmp_path / 'run'}", f"--out={tmp_path / 'out'}"]) == 0
    assert_close(their_logits(theirs(tmp_path / "out"), TOKENS), logits_of(tmp_path / "run", TOKENS), 1e-4)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), "naïve  clerk ,\n"
    assert (tokenizer(text).input_ids, tokenizer.decode(list(text.encode()))) == (list(text.encode()), text)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    ids = ChatEncoder(load_tokenizer("bytes"), None).encode([Conversation(chat)], ["it"])[0].ids.tolist()
    assert tokenizer.apply_chat_template(chat, return_dict=False) == ids


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", long_but_for(["HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m", "openai-community/gpt2"], 0)
)
def test_real_weights_give_their_logits_continuations_and_tensors(name, tmp_path, capsys):
    import transformers

    try:
        files = weight_files(name)
    except jaxlm.DataError as error:
        pytest.skip(str(error))
    prompt, model = "In 1912 the ferry from Dover took 3 hours, and", theirs(name)
    ours = generated(capsys, f"--model={name}", f"--prompt={prompt}", "--max_tokens=24")
    assert run_command(["export", f"--model={name}", f"--out={tmp_path}"]) == 0
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(prompt).input_ids
    assert ours["token_ids"] == their_greedy(model, ids, 24)
    assert_close(logits_of(name, [ids]), their_logits(model, [ids]), 1e-4)
    written = {key.removeprefix("transformer."): x for key, x in load_file(tmp_path / "model.safetensors").items()}
    given = {key: x for key, x in load_file(files[0]).items() if not BUFFERS.search(key)}
    assert written.keys() == given.keys()
    assert all(np.array_equal(written[key], x.astype(np.float32)) for key, x in given.items())
    assert weights_of(tmp_path).keys() == weights_of(name).keys()


@pytest.mark.long
def test_mixtrals_router_gradients_match(tmp_path):
    import torch

    model = theirs(folder := exported("mixtral", tmp_path / "out")).requires_grad_(True)
    model(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    changes = dict(optimizer=dict(clip_norm=None, beta1=0), model=dict(moe=dict(experts=3, aux_weight=0)))
    batch = dict(inputs=TOKENS[:, :-1], targets=TOKENS[:, 1:], weights=np.ones((2, 39)))
    ours = moment(take_steps(tiny(train=dict(init_from=folder), **changes), [batch])[0], "mu")
    for i, layer in enumerate(model.model.layers):
        assert_close(ours[f"layers.{i}.mlp.router.weight"].T, layer.mlp.gate.weight.grad.numpy(), 1e-4)


def test_each_kind_of_request_gets_the_answers_of_lm_evals_own_back_end(tmp_path):
    from lm_eval.models.huggingface import HFLM

    from jaxlm.config.schema import EvalConfig
    from jaxlm.inference.harness import Model
    from jaxlm.inference.saved import load_engine
    from jaxlm.inference.tasks import Tasks

    saved = open_model(folder := exported("mistral", tmp_path / "model"))
    names, outcomes = ("choose", "cloze", "roll", "write"), []
    tasks = Tasks(EvalConfig(tasks=names, include_path=write_tasks(tmp_path), fewshot=5))  # past the context of 64
    tasks.loaded["tasks"]["roll"].set_config("num_fewshot", 0)
    for model in (
        Model(saved.model, saved.tokenizer(), saved.generation).on(load_engine(saved, "float32")),
        HFLM(folder, dtype="float32", device="cpu"),
    ):
        scores = tasks.score(model)
        outcomes.append((scores, {n: [r.resps[0] for r in t.instances] for n, t in tasks.loaded["tasks"].items()}))
    (scores, answers), (their_scores, their_answers) = outcomes
    assert answers.pop("write") == their_answers.pop("write")
    assert_close(answers, their_answers, 1e-5)
    assert_close(scores, their_scores, 1e-4)


def test_a_models_repetition_penalty_is_followed_as_in_transformers(tmp_path, capsys):
    export(replace(random_model("llama"), generation=dict(repetition_penalty=1.3)), tmp_path, "float32")
    model, prompts = theirs(tmp_path), ["The miller paints a long wall", "Hi"]
    ours = generated(capsys, f"--model={tmp_path}", *(f"--prompt={p}" for p in prompts), "--max_tokens=30")
    expected = [their_greedy(model, list(prompt.encode()), 30) for prompt in prompts]
    assert [each["token_ids"] for each in ours["completions"]] == expected
    model.generation_config.repetition_penalty = 1.0
    assert their_greedy(model, list(b"Hi"), 30) != expected[1]
