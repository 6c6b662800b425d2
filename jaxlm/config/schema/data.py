"""The `data` section."""

from dataclasses import dataclass
from typing import Literal

from jaxlm.config.schema.keys import REQUIRED, Need, section, setting
from jaxlm.config.schema.objectives import CAUSAL, DECODERS, IMAGES, MASKED, ON_TEXT, RETRIEVAL, SPANS

OWN_SHUFFLE = Need(
    lambda config: config.data.shuffle and config.data.order == "jaxlm",
    refusal="does nothing without data.shuffle and data.order=jaxlm",
)


@dataclass(frozen=True)
class Source:
    name: str = setting(REQUIRED, "Its name in the log.", resume="files")
    path: str = setting(REQUIRED, "Given like `data.train`.", tag="path", resume="files")
    weight: float = setting(1.0, "Its share of the sequences, relative to the others'.", low=0)
    text_field: str | None = setting(None, "None: `data.text_field`.", resume="files")


@dataclass(frozen=True)
class EvalSet:
    name: str = setting(REQUIRED, "Its loss is logged as `eval_loss/NAME`.")
    path: str = setting(REQUIRED, "Given like `data.train`.", tag="path")
    text_field: str | None = setting(None, "None: `data.text_field`.")


@dataclass(frozen=True)
class Masking:
    rate: float = setting(0.15, "The share of raw text's tokens to predict.", above=0, below=1)
    most: int | None = setting(None, "The most in a sequence. None: `rate` of `data.seq_len`, rounded up.", low=1)
    short_rate: float = setting(0.0, "The share of training rows that are cut to a random length.", low=0, below=1)


@dataclass(frozen=True)
class Questions:
    stride: int = setting(128, "Tokens that a passage's windows share, as transformers counts them.", low=0)
    question_length: int = setting(64, "A question is cut to this many tokens.", low=1)
    best: int = setting(20, "The likeliest starts and ends that are paired in each window.", low=1, resume="harmless")
    answer_length: int = setting(30, "The most tokens in a predicted answer.", low=1, resume="harmless")


@dataclass(frozen=True)
class Cloze:
    query_length: int = setting(64, "Tokens in a query. `data.seq_len` is that of a title with its block.", low=3)
    query_in_block: float = setting(0.1, "The chance that a training query stays in its block.", low=0, below=1)
    single_sentences: bool = setting(True, "Use documents of one sentence too, with a half of it as the query.")
    titles: str | None = setting(
        None, "For a `data.train` that is a `.bin/.idx`: a pair with each document's title.", tag="path"
    )


@dataclass(frozen=True)
class Images:
    min_crop: float = setting(0.08, "Training crops keep at least this share of the area. 1: no crop.", above=0)
    flip: bool = setting(True, "Mirror half of the training images.")
    class_fraction: float = setting(1.0, "Use this share of the classes: the first, by name.", above=0)
    data_fraction: float = setting(1.0, "Train on this share of each class.", above=0)


@dataclass(frozen=True)
class DataConfig:
    train: str = setting(
        "builtin",
        "A file, folder, glob or prepared prefix, or its URL; `builtin` (Python's standard library); or `synthetic`.",
        tag="path",
        resume="files",
    )
    eval: str | None = setting(
        None, "Held-out data, given like `train`. None: the part that `split` holds out.", tag="path", resume="files"
    )
    mixture: tuple[Source, ...] = setting((), "Named sources with weights, in place of `train`.")
    eval_sets: tuple[EvalSet, ...] = setting((), "Named held-out sets, in place of `eval`.", resume="files")
    split: str | None = setting(
        None,
        "Shares to train on, evaluate on and leave, such as `969,30,1`, unless held-out data is named.",
        resume="files",
    )
    tokenizer: str | None = setting(
        None, "`bytes`, a hub name, a `tokenizer.json` or its folder.", tag="path", resume="files", objectives=ON_TEXT
    )
    eod_token: str | None = setting(
        None, "The token that ends each document. None: the tokenizer's end token.", resume="files", objectives=ON_TEXT
    )
    chat_template: str | None = setting(
        None,
        "A Jinja file that renders conversations, for SFT. None: the tokenizer's.",
        tag="path",
        resume="files",
        objectives=DECODERS,
    )
    text_field: str | None = setting(
        None,
        "The field of a record that holds its text. None: the obvious one.",
        resume="files",
        objectives=(CAUSAL, MASKED, RETRIEVAL),
    )
    skip_bad_lines: bool = setting(
        False,
        "Skip records that cannot be read, and count them.",
        resume="files",
        objectives=(*DECODERS, MASKED, RETRIEVAL, IMAGES),
        tag="sample_form",
    )
    split_special_tokens: bool = setting(
        False,
        "Read a special token that raw text or a conversation spells out as ordinary text, and not as that token.",
        resume="files",
        objectives=DECODERS,
    )
    seq_len: int = setting(
        256, "Tokens in a sequence. An image has one for each patch, and one more.", low=1, tag="sample_form"
    )
    shuffle: bool = setting(True, "Take the sequences in a fresh random order in each epoch.")
    shuffle_block: int = setting(
        1,
        "This many consecutive sequences stay together in that order, so that a store gets fewer requests.",
        low=1,
        below=257,
        objectives=(CAUSAL,),
        needs=(OWN_SHUFFLE,),
    )
    order: Literal["jaxlm", "megatron", "neox"] = setting(
        "jaxlm",
        "Whose shuffling to use. The other two replay that framework's, with an index of the whole run.",
        objectives=(CAUSAL,),
    )
    isolate_documents: bool = setting(
        False, "Keep attention within each document of a packed sequence.", objectives=(CAUSAL,), tag="sample_form"
    )
    reset_positions: bool = setting(
        False, "Count positions from 0 in each document.", objectives=(CAUSAL,), tag="sample_form"
    )
    mask_eod_loss: bool = setting(
        False, "No loss where the input is the end-of-document token.", objectives=(CAUSAL,), tag="sample_form"
    )
    masking: Masking = section(Masking, objectives=(MASKED,), tag="sample_form")
    questions: Questions = section(Questions, objectives=(SPANS,), tag="sample_form")
    cloze: Cloze = section(Cloze, objectives=(RETRIEVAL,), tag="sample_form")
    images: Images = section(Images, objectives=(IMAGES,), tag="sample_form")
