"""The encoders' examples: from text, TFRecords, SQuAD files and folders of images."""

import errno
import json

import numpy as np
import pytest
from PIL import Image

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.data.sampling.completion import complete_config
from jaxlm.data.sampling.sources import open_sources
from jaxlm.objectives.retrieval.passage_files import read_passages
from jaxlm.objectives.vit.images import decoded
from tests.encoders import bert_record, data_for, encoder, write_images, write_squad, write_tfrecord
from tests.helpers import sentences, training_batches, write_jsonl

CLS, MASK, SEP = 0xFD, 0xFE, 256


def batches_of(objective, model=(), **data):
    return training_batches(encoder(objective, model=dict(model), data=data))


def parts(ids, length):
    assert (ids[0], ids[length - 1]) == (CLS, SEP) and not ids[length:].any()
    return bytes(0 if i == SEP else i for i in ids[1 : length - 1]).decode().split("\0")


def test_text_is_paired_and_masked_as_bert_does_and_afresh_in_each_epoch(tmp_path):
    texts = [" ".join(f"Line {i} of text {n}." for i in range(40)) for n in range(10)]
    data = dict(train=str(write_jsonl(tmp_path / "a.jsonl", texts)), tokenizer="bytes", seq_len=103, shuffle=False)
    batches = batches_of("masked_lm", **data)
    epoch = len(batches.samples["train"])
    samples, seen = [batches.sample(("train", i)) for i in range(10 * epoch)], []
    for sample in samples:
        ids, count = sample["inputs"].copy(), int(sample["weights"].sum())
        places, targets = sample["masked_positions"][:count], sample["targets"][:count]
        assert count == round(0.15 * (sample["lengths"] - 3)) == len(set(places))
        seen += [0 if i == MASK else 1 if i == target else 2 for i, target in zip(ids[places], targets, strict=True)]
        ids[places] = targets
        first, second = parts(ids, sample["lengths"])
        assert first.endswith(".") and sample["token_types"].sum() == len(second) + 1
        assert sample["is_random"] or any(first + second in text for text in texts)
        assert not sample["is_random"] or first[-7:] not in second
    assert np.bincount(seen) / len(seen) == pytest.approx([0.8, 0.1, 0.1], abs=0.015)
    assert np.mean([sample["is_random"] for sample in samples]) == pytest.approx(0.5, abs=0.06)
    assert (samples[0]["masked_positions"] != samples[epoch]["masked_positions"]).any()
    np.testing.assert_equal(batches_of("masked_lm", **data).sample(("train", epoch)), samples[epoch])


def test_the_end_of_a_row_does_not_tell_whether_its_second_part_is_random(corpus):
    batches = batches_of("masked_lm", train=corpus, tokenizer="bytes", seq_len=128)
    samples = [batches.sample(("train", i)) for i in range(400)]
    ends = [[x["inputs"][x["lengths"] - 2] == ord(".") for x in samples if x["is_random"] == side] for side in (0, 1)]
    assert np.mean(ends[0]) == pytest.approx(np.mean(ends[1]), abs=0.1)


def test_a_query_is_a_sentence_that_mostly_leaves_its_titled_block(tmp_path):
    documents = [dict(title=f"T{n}", text=" ".join(f"Line {i} of {n}." for i in range(5))) for n in range(40)]
    data = dict(train=str(write_jsonl(tmp_path / "a.jsonl", documents)), tokenizer="bytes", seq_len=96)
    batches, stays = batches_of("retrieval", **data), []
    blocks = batches.samples["train"]
    for sample in (*(batches.sample(("train", i)) for i in range(600)), *(blocks[i] for i in range(40))):
        (title, block), (query,) = (
            parts(sample["inputs"], sample["lengths"]),
            parts(sample["queries"], sample["query_lengths"]),
        )
        assert query.strip().startswith("Line") and query.endswith(f"of {title[1:]}.")
        stays.append(query in block)
    assert np.mean(stays[:600]) == pytest.approx(0.1, abs=0.035) and not any(stays[600:])
    with pytest.raises(jaxlm.DataError, match=r"line 1 has no field 'title'.* needs a title"):
        batches_of("retrieval", **data | dict(train=str(write_jsonl(tmp_path / "b.jsonl", sentences(9)))))


def test_tfrecords_are_read_in_any_order_across_files(tmp_path):
    for i in range(2):
        write_tfrecord(tmp_path / f"{i}.tfrecord", map(bert_record, range(5 * i, 5 * i + 5)))
    records = batches_of("masked_lm", train=str(tmp_path)).samples["train"]
    assert [records[i]["inputs"][0] for i in (7, 0, 9)] == [207, 200, 209] and len(records) == 10
    assert (records[7]["lengths"], records[7]["is_random"]) == (16, 1)
    assert (records[7]["targets"][:3].tolist(), records[7]["weights"].tolist()) == ([130, 7, 0], [1, 1] + [0] * 6)


@pytest.mark.parametrize(
    ("record", "damage", "message"),
    [
        (bert_record(2), lambda b: b[:-30] + bytes([b[-30] ^ 1]) + b[-29:], "record 2 fails its CRC"),
        (bert_record(2), lambda b: b[:-3], "record 2 is cut short"),
        (bert_record(2), lambda b: b"\1" + b[1:], "record 1 fails its CRC"),
        (bert_record(2, length=64), bytes, "record 2 has 64 tokens, and data.seq_len is 48"),
        (
            {k: x for k, x in bert_record(2).items() if k != "segment_ids"},
            bytes,
            "record 2 lacks the feature segment_ids",
        ),
        (bert_record(2) | dict(masked_lm_ids=[300, 1, 0]), bytes, "record 2 has masked_lm_ids outside 0 to 258"),
        (bert_record(2) | dict(input_mask=[0] + [1] * 47), bytes, "record 2 has padding before a token"),
    ],
)
def test_a_bad_tfrecord_is_named(record, damage, message, tmp_path):
    file = write_tfrecord(tmp_path / "a.tfrecord", [bert_record(1), record])
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(jaxlm.DataError, match=f"a.tfrecord, {message}"):
        batches_of("masked_lm", train=str(file)).batch(0)


def test_a_damaged_index_of_tfrecords_in_the_cache_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLM_CACHE", str(tmp_path / "cache"))
    file = write_tfrecord(tmp_path / "a.tfrecord", map(bert_record, range(5)))
    batches_of("masked_lm", train=str(file))
    (index,) = (tmp_path / "cache/derived").iterdir()
    index.write_bytes(bytes(24) + index.read_bytes()[24:])
    records = batches_of("masked_lm", train=str(file)).samples["train"]
    assert [records[i]["inputs"][0] for i in range(5)] == [200, 201, 202, 203, 204]


def test_an_image_that_cannot_be_read_just_now_is_never_passed_over(tmp_path, monkeypatch):
    data = data_for("image_classification", tmp_path) | dict(skip_bad_lines=True)
    images = batches_of("image_classification", **data).samples["train"]

    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("PIL.Image.open", fail)
    with pytest.raises(jaxlm.DataError, match="cannot be read"):
        images[0]


def test_windows_cover_the_context_and_point_at_the_answer_or_at_the_start(tmp_path):
    windows, found = (
        batches_of("span_qa", train=str(write_squad(tmp_path / "s.json")), tokenizer="bytes").samples["train"],
        set(),
    )
    for index, (number, start, end) in enumerate(windows.windows):
        sample, question = windows[index], windows.questions[number]
        assert bytes(sample["inputs"][11 : sample["lengths"] - 1].tolist()) == question.context.encode()[start:end]
        assert start == 0 or windows.windows[index - 1].end - start == 12
        if sample["answers"].any():
            assert (
                bytes(sample["inputs"][sample["answers"][0] : sample["answers"][1] + 1].tolist()).decode()
                == question.answers[0]
            )
            found.add(number)
    assert len(found) == 30 < len(windows)


def test_a_misplaced_answer_is_counted_and_an_impossible_question_refused(tmp_path):
    file = write_squad(tmp_path / "s.json")
    content = json.loads(file.read_text())
    (question,) = content["data"][0]["paragraphs"][4]["qas"]
    question["answers"][0]["answer_start"] += 1
    file.write_text(json.dumps(content))
    (usage,) = batches_of("span_qa", train=str(file), tokenizer="bytes").usage()
    assert usage["remark"].startswith("30 questions, of which 1 have no answer") and "q4" in usage["remark"]
    question.update(answers=[], is_impossible=True)
    file.write_text(json.dumps(content))
    with pytest.raises(jaxlm.DataError, match="article 1, paragraph 5, question 1 has no answer, as in SQuAD v2"):
        batches_of("span_qa", train=str(file), tokenizer="bytes")


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 90, "png", (90, 90, 90)),
        ("I;16", 90 << 8, "png", (90, 90, 90)),
        ("P", (200, 30, 0), "gif", (200, 30, 0)),
        ("RGBA", (200, 30, 0, 0), "png", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
    ],
)
def test_any_mode_of_image_becomes_rgb(mode, colour, suffix, expected, tmp_path):
    Image.new(mode, (8, 8), colour).save(file := tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(np.asarray(decoded(str(file), 3))[3, 3], expected, atol=2)


def test_a_rotated_image_is_turned_upright(tmp_path):
    upright, exif = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3)), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    upright.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_equal(np.asarray(decoded(str(tmp_path / "a.png"), 1)), np.asarray(upright))


def test_class_folders_with_strays_fractions_and_a_broken_image(tmp_path, monkeypatch):
    root, unset = write_images(tmp_path / "images"), dict(image=dict(classes=None))
    for stray in ("red/notes.txt", "red/._0.png", "red/.cache/0.png", "cover.png"):
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_text("not an image")
    batches = batches_of("image_classification", unset, train=str(root))
    assert (batches.config.model.image.labels, len(batches.samples["train"])) == (("blue", "green", "red"), 24)
    batch = batches.batch(0)
    np.testing.assert_equal(batch["images"].mean((1, 2)).argmax(1), 2 - batch["labels"])
    fewer = batches_of(
        "image_classification", unset, train=str(root), images=dict(class_fraction=0.7, data_fraction=0.5)
    )
    assert (fewer.config.model.image.classes, len(fewer.samples["train"])) == (2, 8)

    flipped = batches_of("image_classification", train=str(root), shuffle=False, images=dict(min_crop=1))
    plain, drawn = (
        flipped.samples["train"][0]["images"],
        [flipped.sample(("train", 24 * i))["images"] for i in range(12)],
    )
    assert {each.tobytes() for each in drawn} == {plain.tobytes(), plain[:, ::-1].tobytes()}

    (root / "green/3.png").write_bytes((root / "green/3.png").read_bytes()[:200])
    with pytest.raises(jaxlm.DataError, match=r"green/3.png is not a whole image"):
        batches_of("image_classification", train=str(root))
    assert batches_of("image_classification", train=str(root), skip_bad_lines=True).samples["train"][11]["weights"] == 0
    monkeypatch.setattr("jaxlm.objectives.vit.images.MOST_PIXELS", 300)
    with pytest.raises(jaxlm.DataError, match=r"blue/0.png has more than the limit of 300 pixels"):
        batches_of("image_classification", train=str(root))


@pytest.mark.parametrize("objective", ["span_qa", "image_classification"])
def test_a_split_keeps_training_and_held_out_examples_apart(objective, tmp_path):
    sources = open_sources(
        complete_config(parse_config(config := encoder(objective, data=data_for(objective, tmp_path))))
    )
    trained, held = (
        {each[0] for each in getattr(part, "files", None) or part.questions}
        for part in (training_batches(config).samples["train"], sources.held_out()["train"])
    )
    assert not trained & held and len(held) / len(trained | held) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    "content",
    [
        'id\ttext\ttitle\n7\t"A ""b"" c"\tT\n',
        '\ufeffTitle\tID\tText\r\nT\t7\tA "b" c\r\n',
        '7\tA "b" c\tT',
        '{"id": 7, "title": "T", "text": "A \\"b\\" c"}\n',
    ],
)
def test_passages_are_read_as_people_save_them(content, tmp_path):
    (tmp_path / "passages").write_bytes(content.encode())
    assert list(read_passages(tmp_path / "passages")) == [dict(id="7", title="T", text='A "b" c')]
