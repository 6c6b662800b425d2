"""Our model class for lm-eval. It cuts and truncates requests as lm-eval's Hugging Face back end does."""

import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxlm.base.errors import ConfigError
from jaxlm.checkpoint.saved import stated_ends
from jaxlm.config.schema import ModelConfig
from jaxlm.data.tokenize.tokenizer import Tokenizer
from jaxlm.inference.engine import Engine
from jaxlm.inference.generation import Generator, Sampling, models_penalty
from jaxlm.inference.scoring import Scorer, start_token

SEED = 1234
NEUTRAL_OPTIONS = {"num_beams": 1}


class Model(TemplateLM):
    """Until it is given an engine it only checks the requests, and its answers are blank."""

    def __init__(self, model: ModelConfig, tokenizer: Tokenizer, generation: Mapping[str, Any]) -> None:
        super().__init__()
        self.codec = tokenizer
        self.end_ids = {tokenizer.eod, *stated_ends(generation)}
        self.generation = generation
        self.max_length = model.max_positions
        self.vocab_size = model.vocab_size
        self.scorer: Scorer | None = None
        self.generator: Generator | None = None
        self.encoded: dict[str, np.ndarray] = {}  # a run evaluates many times, and tokenizes once

    def on(self, engine: Engine) -> "Model":
        self.scorer = Scorer(engine)
        self.generator = Generator(engine)
        return self

    @property
    def eot_token_id(self) -> int:
        return self.codec.eod

    @property
    def prefix_token_id(self) -> int:
        return start_token(self.codec)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if string not in self.encoded:
            (self.encoded[string],) = self.codec.encode([string])
        ids = self.encoded[string].tolist()
        start = self.codec.frame[0]
        if max(ids, default=0) >= self.vocab_size:
            raise ConfigError(f"A task's text has the token id {max(ids)}, outside the model's {self.vocab_size} rows.")
        return ids if add_special_tokens is False or ids[: len(start)] == start else start + ids

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = []
        for _texts, context, continuation in requests:
            if len(continuation) > self.max_length:
                raise ConfigError(
                    f"A task has an answer of {len(continuation):,} tokens, and the model's context is "
                    f"{self.max_length:,}. Choose another task, or a longer model.max_positions."
                )
            pairs.append(((context or [self.prefix_token_id])[len(continuation) - self.max_length - 1 :], continuation))
        return self.scorer.score(pairs) if self.scorer else [(0.0, False)] * len(pairs)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        windows = [
            (number, *make_disjoint_window(window))
            for number, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
        ]
        totals = [0.0] * len(requests)
        for (number, *_), (score, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += score
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        alike = collections.defaultdict(list)
        texts = dict[int, str]()
        for number, request in enumerate(requests):
            alike[repr(request.args[1])].append(number)
        for numbers in alike.values():
            options = dict(normalize_gen_kwargs(requests[numbers[0]].args[1]))
            texts.update(zip(numbers, self.continued([requests[n].args[0] for n in numbers], options), strict=True))
        return [texts[number] for number in range(len(requests))]

    def continued(self, contexts: list[str], options: dict[str, Any]) -> list[str]:
        stops = [stop for stop in options.pop("until") if stop]
        limit = options.pop("max_gen_toks")
        sampling = Sampling(options.pop("temperature", 1.0), options.pop("top_k", 50), options.pop("top_p", None))
        sampling = sampling if options.pop("do_sample") else Sampling()
        penalty = options.pop("repetition_penalty", None) or models_penalty(self.generation)
        sampling = replace(sampling, repetition_penalty=penalty)
        unknown = [key for key, value in options.items() if NEUTRAL_OPTIONS.get(key) != value]
        if unknown:
            raise ConfigError(f"A task generates with {', '.join(unknown)}, which jaxlm does not implement.")
        if limit >= self.max_length:
            raise ConfigError(
                f"A task generates up to {limit:,} tokens, and the model's context is {self.max_length:,}. "
                "Lower the task's max_gen_toks, or raise model.max_positions."
            )
        end_ids = self.end_ids | {self.codec.special[stop] for stop in stops if stop in self.codec.special}

        def has_ended(_number: int, ids: list[int]) -> bool:
            text = self.codec.decode(np.array(ids))
            return ids[-1] in end_ids or any(stop in text for stop in stops)

        prompts = [self.tok_encode(text)[limit - self.max_length :] or [self.prefix_token_id] for text in contexts]
        if self.generator is None:
            return [""] * len(prompts)
        results = self.generator.generate(prompts, [limit] * len(prompts), has_ended, sampling, SEED)
        return [postprocess_generated_text(self.codec.decode(np.array(ids)), stops, None) for ids in results]
