"""Scoring and generation against the training path, which has no cache and no packing."""

import json
import math
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxlm.base.errors import ConfigError
from jaxlm.config.schema import DataConfig
from jaxlm.inference.completion import Completion
from jaxlm.inference.engine import Engine
from jaxlm.inference.generation import Generator, Sampling, sample
from jaxlm.inference.prefix_tree import packed_rows
from jaxlm.inference.scoring import Scorer
from jaxlm.main import run_command
from jaxlm.pretrained.open import open_model
from tests.families import exported, logits_of, random_model, weights_of
from tests.helpers import long_but_for, piece_tokenizer, stream, write_jsonl

LAYOUTS = [("qwen2", 1, 1), ("gpt2", 4, 2), ("mixtral", 4, 2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return exported("gpt2", tmp_path_factory.mktemp("model"))


def engine_of(name, devices=1, tensor=1):
    engine = Engine(open_model(name).config, "float32", jax.devices()[:devices], tensor)
    engine.load(weights_of(name).items())
    return engine


def log_chances(name, sequences):
    longest = max(map(len, sequences))
    return np.asarray(jax.nn.log_softmax(logits_of(name, [[*s, *[0] * (longest - len(s))] for s in sequences])))


def never(*_):
    return False


@pytest.mark.parametrize(("kind", "devices", "tensor"), long_but_for(LAYOUTS, 1))
def test_packed_requests_score_as_each_does_alone(kind, devices, tensor, tmp_path):
    name, rng = exported(kind, tmp_path / "m", max_positions=700), np.random.default_rng(0)
    contexts = [rng.integers(3, size=size).tolist() for size in (1, 2, 5, 30, 30, 90, 600)]
    requests = [(c, rng.integers(3, size=size).tolist()) for c in contexts for size in (1, 1, 4, 50)]
    chances = log_chances(name, [context + answer for context, answer in requests])
    requests.append((contexts[0], [int(chances[0, 0].argmax())]))
    scores = Scorer(engine_of(name, devices, tensor)).score([*requests, ([1], [])])
    expected = [row[np.arange(len(a)) + len(c) - 1, a].sum() for row, (c, a) in zip(chances, requests, strict=False)]
    np.testing.assert_allclose([score for score, _ in scores], [*expected, chances[0, 0].max(), 0], rtol=1e-5)
    assert [greedy for _, greedy in scores[-3:]] == [False, True, True]


def test_a_shared_prefix_is_computed_once():
    ((row,),) = packed_rows([([7] * 100, [choice, 1, 2]) for choice in range(4)])
    assert (len(row.tokens), len(row.picks)) == (100 + 4 * 2, 4 * 3)


@pytest.mark.parametrize(("kind", "devices", "tensor"), long_but_for(LAYOUTS, 2))
def test_a_cached_batch_of_uneven_prompts_equals_the_uncached_path(kind, devices, tensor, tmp_path):
    name, prompts = exported(kind, tmp_path / "m"), [list(b"a"), list(b"The clerk counts 12 moons"), list(b"jars")]
    results = Generator(engine_of(name, devices, tensor)).generate(prompts, [20, 9, 1], never)
    chances = log_chances(name, [prompt + result for prompt, result in zip(prompts, results, strict=True)])
    for prompt, row, result, count in zip(prompts, chances, results, (20, 9, 1), strict=True):
        assert result == row[len(prompt) - 1 :][:count].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1.0), [1, 4, 2, 3]),
        (Sampling(0.5), [1, 16, 4, 9]),
        (Sampling(1.0, top_k=2), [0, 4, 0, 3]),
        (Sampling(1.0, top_p=0.75), [0, 4, 2, 3]),
        (Sampling(1.0, top_k=2, top_p=0.5), [0, 1, 0, 0]),
        (Sampling(1e-44), [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution_worked_by_hand(sampling, weights):
    keys, logits = jax.random.split(jax.random.key(0), 20_000), jax.numpy.log(np.array([0.1, 0.4, 0.2, 0.3]))
    counts = np.bincount(jax.vmap(lambda key: sample(logits, sampling, key))(keys), minlength=4)
    np.testing.assert_allclose(counts / 20_000, np.divide(weights, sum(weights)), rtol=0.1)


def test_draws_depend_on_the_seed_and_not_on_the_batch(folder):
    generator, prompts = Generator(engine_of(folder)), [[5], [9] * 20, [5]]
    batch = generator.generate(prompts, [12] * 3, never, Sampling(1.0), seed=1)
    alone, other = (generator.generate(prompts[:1], [12], never, Sampling(1.0), seed)[0] for seed in (1, 2))
    assert batch[0] == alone
    assert alone not in (other, batch[2])


def test_streamed_text_holds_back_half_characters_and_stops():
    completion, shown = Completion(random_model("llama"), "x", 20, ["END"], chat=False), []
    for count in range(1, 9):
        completion.update(list("éEx END".encode())[:count])
        shown.append(completion.settled_text())
    assert shown == ["", "é", "é", "éEx", "éEx ", "éEx ", "éEx ", "éEx "]
    assert completion.has_stopped
    completion.update([65, 256])
    assert (completion.text, completion.token_ids, completion.has_stopped) == ("A", [65, 256], True)


def test_a_prompt_that_ends_in_spelt_out_characters_does_not_garble_what_follows(tmp_path):
    saved = random_model("llama", vocab_size=300)
    completion = Completion(replace(saved, data=DataConfig(tokenizer=piece_tokenizer(tmp_path))), "안녕", 20, [], False)
    completion.update([1 + byte for byte in "하세요".encode()])
    assert completion.text == "하세요"


def test_logits_that_overflow_are_neither_scored_nor_sampled():
    saved = random_model("llama")
    engine = Engine(saved.config, "float16", jax.devices()[:1], 1)
    engine.load((name, x * (3e4 if name == "final_norm.gain" else 1)) for name, x in saved.weights().items())
    with pytest.raises(ConfigError, match="not finite in float16"):
        Scorer(engine).score([([1, 2], [3])])
    with pytest.raises(ConfigError, match="not finite in float16"):
        Generator(engine).generate([[1, 2]], [3], never)


def test_the_command_streams_what_its_json_holds_and_keeps_to_a_learned_context(folder, capsys):
    command = ["generate", f"--model={folder}", "--prompt=Hello", "--chat", "--top_k=3", "--max_tokens=500"]
    assert run_command([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert len(result["token_ids"]) == 64 + 1 - len("<|user|>\nHello\n<|assistant|>\n")
    assert run_command(command) == 0
    assert capsys.readouterr().out == result["text"] + "\n"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["generate", "--prompt="], "is empty"),
        (["generate", "--prompt=" + "x" * 65], "has 65 tokens, and the model's context is 64"),
        (["generate", "--prompt=x", "--top_p=2"], "--top_p: must be a number"),
        (["generate", "--prompt=x", "--model=./nowhere"], "does not exist"),
        (["eval", "--data=missing.txt"], "No file matches"),
        (["eval", "--data=builtin", "--seq_len=65"], "at most 64"),
        (["eval", "--data=builtin", "--limit=3"], "--limit belongs to --tasks"),
    ],
)
def test_bad_input_gets_a_message(args, message, folder, capsys):
    assert run_command([args[0], f"--model={folder}", *args[1:]]) == 2
    assert message in capsys.readouterr().err


def test_the_loss_on_a_file_counts_each_token_once(folder, tmp_path, capsys):
    texts = ["The heron sees a naïve clerk.", "Moons"]
    tokens, file = stream(texts), write_jsonl(tmp_path / "a.jsonl", texts)
    assert run_command(["eval", f"--model={folder}", f"--data={file}", "--seq_len=16", "--json"]) == 0
    windows = [tokens[start : start + 17] for start in range(0, len(tokens) - 1, 16)]
    chances = log_chances(folder, windows)
    nats = -sum(row[np.arange(len(w) - 1), w[1:]].sum() for row, w in zip(chances, windows, strict=True))
    count, size = len(tokens) - 1, len(tokens) - 3
    expected = dict(loss=nats / count, perplexity=math.exp(nats / count), bits_per_byte=nats / math.log(2) / size)
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected | dict(tokens=count, bytes=size), rel=1e-5)
