import numpy as np
import pytest

from benchmarks.data import megatron_dataset
from jaxlm.data.store.indexed import read_shard
from jaxlm.main import run_command
from tests.data.stores import prepare, raw_corpus
from tests.helpers import sentences, text_config, training_batches, write_pair


def ours(prefix, samples, order="megatron", split="9,1"):
    train = dict(global_batch=samples, steps=1, seed=1234)
    batch = training_batches(text_config(prefix, train, tokenizer=None, order=order, split=split)).batch(0)
    return np.hstack([batch["inputs"], batch["targets"][:, -1:]])


@pytest.fixture
def prefix(tmp_path):
    rng = np.random.default_rng(0)
    return write_pair(tmp_path / "a", [rng.integers(250, size=rng.integers(1, 40)) for _ in range(53)])


@pytest.mark.oracle
def test_megatron_reads_what_prepare_writes(corpus, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    assert run_command(["prepare", corpus, "--tokenizer=bytes", f"--out={tmp_path}/a"]) == 0
    theirs = IndexedDataset(f"{tmp_path}/a")
    assert [theirs[i].tolist() for i in range(len(theirs))] == [[*text.encode(), 256] for text in sentences(200)]
    assert theirs.document_indices.tolist() == list(range(201))


@pytest.mark.oracle
def test_megatron_reads_the_shards(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    assert prepare(raw_corpus(tmp_path / "raw", files=3), tmp_path / "a", "--shard=0/1") == 0
    theirs = [IndexedDataset(str(file.with_suffix(""))) for file in sorted(tmp_path.glob("a.shards/*.idx"))]
    texts = [sentences(40 + 7 * number, seed=number) for number in range(3)]
    documents = [[[*text.encode(), 256] for text in each] for each in texts]
    assert [[shard[i].tolist() for i in range(len(shard))] for shard in theirs] == documents


@pytest.mark.oracle
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_we_read_what_megatron_writes(tmp_path, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{tmp_path}/a.bin", dtype)
    builder.add_document(np.arange(5), [2, 3])  # two sentences
    builder.add_document(np.array([65_535]), [1])
    builder.finalize(f"{tmp_path}/a.idx")
    shard = read_shard(tmp_path / "a")
    assert shard.tokens[:].tolist() == [0, 1, 2, 3, 4, 65_535]
    assert [shard.document_start(i) for i in range(shard.documents + 1)] == [0, 5, 6]


@pytest.mark.oracle
@pytest.mark.parametrize("samples", [20, 70, 115, 200])  # part of an epoch; a short last epoch; a long one; several
@pytest.mark.parametrize("split", ["9,1", "90,7,3"])
def test_the_replayed_order_is_gptdatasets(prefix, samples, split):
    theirs = megatron_dataset(prefix, 16, samples, seed=1234, split=split)
    expected = [[*theirs[i]["tokens"].tolist(), theirs[i]["labels"][-1].item()] for i in range(samples)]
    assert ours(prefix, samples, split=split).tolist() == expected


def test_neoxs_order_shuffles_all_the_epochs_together(prefix, tmp_path):
    """Worked from its description: shuffle the documents of every epoch, cut the stream, shuffle the windows."""
    shard, rng = read_shard(tmp_path / "a"), np.random.RandomState(1234)
    documents = np.split(shard.tokens[:], np.cumsum(shard.lengths[:]))[:48]
    assert sum(map(len, documents)) < 70 * 16 < 1.5 * sum(map(len, documents))
    tokens = np.concatenate([documents[i] for i in rng.permutation(np.tile(np.arange(48), 2))])
    expected = [tokens[16 * i : 16 * i + 17].tolist() for i in rng.permutation((len(tokens) - 1) // 16)[:70]]
    assert ours(prefix, 70, "neox").tolist() == expected != ours(prefix, 70, "megatron").tolist()
