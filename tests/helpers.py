"""Small configs, batches and corpora that many tests share."""

import json
import os
import random
import struct
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.config.load import as_config_dict, override, parse_config
from jaxlm.config.schema import Config
from jaxlm.data.formats.files import find_files
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.data.sampling.completion import complete_config
from jaxlm.data.sampling.sources import open_sources
from jaxlm.data.store.cache import open_cached
from jaxlm.data.tokenize.encoding import Encoder
from jaxlm.data.tokenize.tokenizer import load_tokenizer
from jaxlm.optim.state import moments

ROOT = Path(__file__).parents[1]
TINY = {
    "model": dict(vocab_size=259, width=32, layers=2, heads=4, kv_heads=2, mlp_width=48, qk_norm=True),
    "data": dict(train="synthetic", seq_len=16),
    "optimizer": dict(lr=1e-2),
    "schedule": dict(kind="constant"),
    "precision": dict(compute="float32"),
    "train": dict(global_batch=16, steps=6, log_every=1),
}


def long_but_for(cases, *kept):
    """Cases for `parametrize`, of which CI runs only those at the places `kept`."""
    values = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*each, marks=[pytest.mark.long] * (i not in kept)) for i, each in enumerate(values)]


def tiny(**changes):
    """`tiny(model=dict(layers=1))` changes those keys alone."""
    return as_config_dict(override(override(Config(), TINY), changes))


def random_batch(config, seed=0):
    """Rows with very different numbers of targets, so that a mean of means shows."""
    rng, (rows, length) = np.random.default_rng(seed), (config.train.global_batch, config.data.seq_len)
    tokens = rng.integers(config.model.vocab_size, size=(rows, length + 1), dtype=np.int32)
    weights = np.arange(length) < rng.integers(1, length + 1, size=(rows, 1))
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": weights.astype(np.float32)}


def take_steps(config, batches, devices=1, state=None):
    """The last state and each step's metrics."""
    devices = jax.devices()[:devices]
    state = jaxlm.init_state(config, devices) if state is None else state
    step, history = jax.jit(jaxlm.make_train_step(config, devices)), []
    for batch in batches:
        state, metrics = step(state, batch)
        history.append(jax.device_get(metrics))
    return state, history


def after_updates(optimizer, params, grads):
    """The weights after one update for each of the gradients."""
    state = optimizer.init(params)
    for step, each in enumerate(grads):
        updates, state = optimizer.update(each, state, params, step=step)
        params = {name: np.asarray(x + updates[name]) for name, x in params.items()}
    return params


def moment(state, field):
    """One field of the optimizer's state, such as `mu`, by the names of the weights."""
    return moments(state.opt_state, state.params)[field]


def assert_close(actual, expected, tolerance):
    """Each array within `tolerance` of the largest magnitude in the one that it should equal."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), want in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert np.isfinite(want).all()
        bound = tolerance * np.abs(want).max()
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=jax.tree_util.keystr(path))


def sentences(count, seed=0):
    rng = random.Random(seed)
    who, does, what = ("cat", "miller", "heron", "naïve clerk"), ("sees", "paints", "counts"), ("bridge", "jar", "moon")
    return [f"The {rng.choice(who)} {rng.choice(does)} {rng.randrange(99)} {rng.choice(what)}s." for _ in range(count)]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in records))
    return path


def rows(workdir, having="loss"):
    lines = (Path(workdir) / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if having in row]


def flags(**changes):
    """Command-line flags for the tiny config."""
    merged = {section: {**TINY.get(section, {}), **changes.get(section, {})} for section in {*TINY, *changes}}
    return ["--config=quickstart"] + [f"--config.{s}.{k}={v}" for s, keys in merged.items() for k, v in keys.items()]


def environment(devices=1):
    return {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT), "XLA_FLAGS": ""}


def python(*args, devices=1, cwd=None, check=True):
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment(devices))
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def word_tokenizer(parent, words, added=(), **settings):
    """A tokenizer's folder. `</s>` is id 0, then come the words, then the added tokens."""
    vocab = {word: i for i, word in enumerate(["</s>", *words])}
    options = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)
    special = {"</s>": 0} | {token: len(vocab) + i for i, token in enumerate(added)}
    definition = {
        "version": "1.0",
        "added_tokens": [dict(id=i, content=token, **options) for token, i in special.items()],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "</s>"},
    }
    (parent / "tokenizer").mkdir()
    (parent / "tokenizer/tokenizer.json").write_text(json.dumps(definition | settings))
    return str(parent / "tokenizer")


def piece_tokenizer(parent):
    """As Llama 2's: it adds a space before a text, and spells what it does not know in bytes."""
    pieces, space = ["</s>", *(f"<0x{i:02X}>" for i in range(256)), "\u2581", "a", "\u2581a", "é"], "\u2581"
    model = dict(type="BPE", vocab={x: i for i, x in enumerate(pieces)}, merges=[[space, "a"]], byte_fallback=True)
    into = [dict(type="Prepend", prepend=space), dict(type="Replace", pattern=dict(String=" "), content=space)]
    back = [dict(type="Replace", pattern=dict(String=space), content=" "), dict(type="ByteFallback"), dict(type="Fuse")]
    back.append(dict(type="Strip", content=" ", start=1, stop=0))
    steps = dict(normalizer=dict(type="Sequence", normalizers=into), decoder=dict(type="Sequence", decoders=back))
    return word_tokenizer(parent, [], model=model, pre_tokenizer=None, **steps)


def stored_arrays(workdir, step):
    """A checkpoint as Orbax alone reads it."""
    import orbax.checkpoint as ocp

    arrays, reader = {}, ocp.PyTreeCheckpointer()
    for path in filter(Path.is_dir, Path(workdir, f"checkpoints/{step}/state").resolve().iterdir()):
        names = reader.metadata(path).item_metadata.tree
        arrays |= reader.restore(path, restore_args={name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names})
    assert arrays
    return arrays


def text_config(source, train=(), **data):
    return tiny(data=dict(train=str(source), tokenizer="bytes") | data, train=dict(global_batch=4) | dict(train))


def training_batches(config):
    return TrainingBatches(open_sources(complete_config(parse_config(config))))


def stream(texts):
    return np.array([token for text in texts for token in (*text.encode(), 256)])


def write_pair(prefix, sequences, dtype="<i4", boundaries=None):
    """A `.bin/.idx` pair, written from the format's description and not by jaxlm."""
    code = {"u1": 1, "i1": 2, "<i2": 3, "<i4": 4, "<i8": 5, "<f8": 6, "<u2": 8}[dtype]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    boundaries = np.array(range(len(lengths) + 1) if boundaries is None else boundaries, "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(boundaries))
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + boundaries.tobytes())
    Path(f"{prefix}.bin").write_bytes(b"".join(np.array(sequence, dtype).tobytes() for sequence in sequences))
    return str(prefix)


def prepared(file, tokenizer="bytes", **options):
    """The shard that a raw file gives."""
    return open_cached(str(file), find_files(str(file)), Encoder(load_tokenizer(tokenizer), **options))
