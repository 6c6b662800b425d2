"""Generates text from a run's live weights, for `run.generate` in a user's hook."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from jaxlm.base.errors import ConfigError
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.data.tokenize.tokenizer import Tokenizer
from jaxlm.inference.completion import Completion
from jaxlm.inference.engine import engine_beside_run
from jaxlm.inference.generation import Generator, Sampling, models_penalty
from jaxlm.step.state import StepPlan, TrainState


def no_stored_weights() -> NoReturn:
    raise AssertionError("The weights come with each call.")


class Sampler:
    def __init__(self, step_plan: StepPlan, tokenizer: Tokenizer | None, generation: Mapping[str, Any]) -> None:
        config = step_plan.config
        if tokenizer is None:
            raise ConfigError("run.generate needs a tokenizer. Set data.tokenizer to that of the data.")
        data = replace(config.data, tokenizer=tokenizer.name)
        self.model = SavedModel("this run's model", config.model, data, no_stored_weights, generation=generation)
        self.model.require_decoder("run.generate")
        self.engine = engine_beside_run(step_plan)
        self.generator = Generator(self.engine)
        self.sampling = Sampling(repetition_penalty=models_penalty(generation))

    def generate(self, state: TrainState, prompt: str, max_tokens: int) -> str:
        if not (isinstance(prompt, str) and prompt):
            raise ConfigError(f"run.generate takes some text to continue as its prompt, not {prompt!r}.")
        if not (isinstance(max_tokens, int) and max_tokens > 0):
            raise ConfigError(f"run.generate takes a whole number from 1 up as max_tokens, not {max_tokens!r}.")
        completion = Completion(self.model, prompt, max_tokens, stops=(), chat=False)

        def has_ended(_number: int, token_ids: list[int]) -> bool:
            completion.update(token_ids)
            return completion.has_stopped

        try:
            self.engine.load_state(state)
            self.generator.generate([completion.prompt], [completion.limit], has_ended, self.sampling)
        finally:
            self.engine.weights.clear()  # the next step needs the room
        return completion.text
