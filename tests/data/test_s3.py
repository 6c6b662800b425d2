"""Data in a real S3 server on loopback."""

import os
import shutil
from unittest import mock

import fsspec
import numpy as np
import pytest

from benchmarks.from_a_store import run_trial
from benchmarks.s3 import KEYS, STRANGERS_KEYS, environment_for, s3_server
from jaxlm.base.errors import DataError
from jaxlm.data.remote.store import store_of
from tests.data.stores import open_batches, prepare, raw_corpus, some_batches

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's weed on the path")
needs_slurm = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("slurmctld"), reason="needs root and slurm-wlm")


@pytest.fixture(autouse=True)
def own_environment():
    pytest.importorskip("s3fs")
    store_of.cache_clear()
    with mock.patch.dict(os.environ):
        yield
    store_of.cache_clear()


@pytest.mark.slow
def test_shares_in_s3_give_a_local_pairs_batches_and_a_wrong_bucket_is_named(tmp_path, capsys):
    raw = raw_corpus(tmp_path / "raw")
    out = "s3://bucket/é + 100%/a"
    assert prepare(raw, tmp_path / "pair") == 0
    with s3_server(tmp_path / "server") as (_, port):
        os.environ.update(environment_for(port))
        files = fsspec.filesystem("s3", skip_instance_cache=True)
        files.mkdir("bucket")
        files.put(str(raw), "bucket/raw", recursive=True)
        assert prepare("s3://bucket/raw", out, "--shard=1/2") == prepare("s3://bucket/raw", out, "--shard=0/2") == 0
        client = store_of("s3").fs
        with mock.patch.object(client, "_cat_file", wraps=client._cat_file) as whole_calls:
            np.testing.assert_array_equal(some_batches(out), some_batches(tmp_path / "pair"))
        assert not [call for call in whole_calls.call_args_list if "start" in call.kwargs]

        batches = open_batches(out)
        files.rm([file for file in files.find("bucket") if file.endswith(".bin")])
        with pytest.raises(DataError, match=r"\.bin cannot be read: No such file"):
            batches.batch(0)
        with pytest.raises(DataError, match="s3://nowhere/a is in no bucket"):
            open_batches("s3://nowhere/a")
        os.environ.update(STRANGERS_KEYS)
        store_of.cache_clear()
        assert prepare(raw, "s3://bucket/b", "--shard=0/1") == 2
    said = capsys.readouterr().err
    assert "is denied" in said and not any(key in said for key in (*KEYS.values(), *STRANGERS_KEYS.values()))


@pytest.mark.long
@pytest.mark.parametrize("trial", [pytest.param("array", marks=needs_slurm), "outage", "signal", "refusals"])
def test_a_run_from_s3_comes_through(trial):
    assert run_trial(trial)["faults"] == []
