"""What a rehearsal cannot show of the parts: the code that reads a GPU's output, and that their checks can fail."""

import dataclasses
import json
import sys

import jax
import numpy as np
import pytest
from jax.profiler import ProfileData

from benchmarks.gpu import bare, corpus, experts, gpu_tests, loop, options, peer, trace
from benchmarks.gpu.isolation import with_short_documents
from benchmarks.gpu.job import Job
from jaxlm.config.schema import CompilerConfig
from jaxlm.data.tokenize.tokenizer import load_tokenizer
from jaxlm.ops.grouped.reference import reference_grouped_matmul
from jaxlm.parallel.compiler import compiler_options
from jaxlm.plan.compile import compile_for_h100
from tests.helpers import sentences, write_jsonl

SMALL = {"model.layers": 2, "model.width": 256, "model.heads": 2, "model.vocab_size": 512, "data.seq_len": 256}


@pytest.fixture
def job(tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", sentences(200))
    job = Job(tmp_path, tmp_path, str(text), "bytes", sys.executable, 1, 100, is_rehearsal=True)
    job.log.touch()
    return job


def told(job, key):
    return [entry for entry in map(json.loads, job.journal.read_text().splitlines()) if key in entry]


def test_bpe_joins_the_commonest_pair_first():
    merges = corpus.train_merges("\n".join(["hug"] * 10 + ["pug"] * 5 + ["pun"] * 12 + ["bun"] * 4 + ["hugs"] * 5), 4)
    assert merges == [("u", "g"), ("u", "n"), ("h", "ug"), ("p", "un")]  # in 20, 16, 15 and 12 words


def test_the_default_tokenizer_shortens_code_and_loses_no_byte(tmp_path):
    tokenizer = load_tokenizer(str(corpus.write_tokenizer(tmp_path / "tokenizer", is_toy=True)))
    code, odd = "def main(self):\n    return self.name\n", "".join(map(chr, range(1, 400))) + "\u4e2d"
    assert len(tokenizer.encode([code])[0]) < 0.7 * len(code)
    assert tokenizer.decode(tokenizer.encode([odd])[0]) == odd


def test_a_book_is_cut_into_pages_and_short_documents_are_left_alone():
    book, notes = np.zeros((64, 4096), np.int32), np.tile(np.arange(4096, dtype=np.int32) // 200, (64, 1))
    cut, kept = (batch["segment_ids"] for batch in with_short_documents([{"segment_ids": x} for x in (book, notes)]))
    assert (cut[:, -1] + 1).mean() == pytest.approx(7, abs=1)
    np.testing.assert_array_equal(kept, notes)


def test_a_saves_cost_is_its_pause_and_the_slower_steps_after_it():
    rows = {100: {"step_time": 9.0}, 110: {"step_time": 1.5}, 120: {"step_time": 1.1}}
    assert loop.cost_of_save(rows, save=100, step_seconds=1.0, pause=4.0) == pytest.approx(4 + 5 + 1)


def test_a_gpus_trace_is_added_up_from_the_first_gpus_streams(job):
    """The planes and lines are named as XLA's CUPTI collector names them."""
    names = ["nvjet_tst_128x256_NNT", "cudnn_generated_fort_native_sdpa_sm90_wgmma", "loop_add_fusion_3", "Memset 0"]

    def plane(name, lines):
        text = "".join(f'event_metadata {{ key: {i} value {{ id: {i} name: "{x}" }} }}' for i, x in enumerate(names))
        for title, events in lines.items():
            listed = "".join(f"events {{ metadata_id: {i} duration_ps: {ms * 10**9} }}" for i, ms in events)
            text += f'lines {{ name: "{title}" {listed} }}'
        return f'planes {{ name: "{name}" {text} }}'

    streams = {"Stream #13(Compute)": [(0, 30), (1, 20), (0, 30), (2, 16)], "Stream #14(Memset)": [(3, 4)]}
    planes = [plane("/device:GPU:0", streams | {"CUPTI overhead": [(2, 999)]})]
    planes += [plane(name, streams) for name in ("/device:GPU:1", "/host:CPU")]
    trace.record_kernels(job, ProfileData.from_text_proto("".join(planes)))
    rows = {entry["row"]: entry["figures"] for entry in told(job, "row")}
    assert [rows[kind]["share"] for kind in trace.KINDS] == [0.2, 0.6, 0, 0.04, 0.16]
    assert rows[f"1. `{names[0]}`"] == {"milliseconds": 60 / trace.TRACED, "share": 0.6, "calls": 2 / trace.TRACED}


def test_each_option_that_is_tried_differs_from_the_default():
    defaults = compiler_options(CompilerConfig(), "gpu", zero_shards=8)
    for name, value in (*options.other_options().items(), *options.other_thresholds(8)):
        assert defaults.get(name) != value


@pytest.mark.oracle
@pytest.mark.parametrize("fault", [None, ("model", "rope_theta", 10_000.0), ("optimizer", "weight_decay", 0.0)])
def test_the_proof_passes_the_peer_and_notices_another_model(job, monkeypatch, fault):
    write_task = peer.write_task

    def with_fault(folder, *rest):
        write_task(folder, *rest)
        task = json.loads((folder / "task.json").read_text())
        task["config"][fault[0]][fault[1]] = fault[2]
        (folder / "task.json").write_text(json.dumps(task))

    monkeypatch.setattr(peer, "write_task", with_fault if fault else write_task)
    monkeypatch.setattr(peer, "open_devices", jax.devices)
    peer.prove_same_model(job)
    assert [entry["holds"] for entry in told(job, "claim")] == [fault is None]


@pytest.mark.h100
@pytest.mark.long
def test_cudnns_and_fp8s_calls_are_counted_in_a_step_for_h100():
    tried = " ".join(options.as_variants(options.other_options().items()))
    others = {"model.attention": "blocked", "compiler.options": tried}
    fused, plain = (compile_for_h100(bare.headline(SMALL | each), 1) for each in ({"precision.fp8": True}, others))
    assert [bare.count_calls(step, bare.FUSED_ATTENTION) for step in (fused, plain)] == [4, 0]
    assert [bare.count_calls(step, bare.FP8_MATMUL) for step in (fused, plain)] == [2 * 21, 0]


def test_a_wrong_product_of_the_experts_fails_its_check(job):
    x = experts.draw(experts.TOY_SHAPES[0])
    exact = experts.exact_products(x)
    exact["weight_gradient_tflops"] *= 1.01
    experts.measure(job, "toy", reference_grouped_matmul, x, exact)
    assert [entry["holds"] for entry in told(job, "claim")] == [False]


@pytest.mark.parametrize(
    ("reason", "devices", "errors"), [("needs several GPUs", 1, 0), ("needs several GPUs", 2, 1), ("needs a GPU", 1, 1)]
)
def test_a_gpu_test_may_skip_only_for_want_of_a_second_gpu(job, reason, devices, errors):
    report = pytest.TestReport("a.py::test", ("a.py", 1, "test"), {}, "skipped", ("a.py", 1, reason), "call")
    gpu_tests.Tally(dataclasses.replace(job, devices=devices)).pytest_runtest_logreport(report)
    assert len(told(job, "error")) == errors
