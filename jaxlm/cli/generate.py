"""Continue one prompt, or several as a batch. It is greedy unless a temperature, top-k or top-p is given.

Example:
  jaxlm generate --model=runs/quickstart --prompt="def main(" --temperature=0.8
  jaxlm generate --model=HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt="What is a comet?"
"""

import argparse
import json

from jaxlm.base.errors import ConfigError
from jaxlm.cli.flags import add_components_flag, add_model_flags, messages_beside_output, model_from, number


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, "of matmuls and activations")
    add_components_flag(parser)
    parser.add_argument("--prompt", required=True, action="append", metavar="TEXT", help="may be repeated")
    parser.add_argument("--chat", action="store_true", help="the prompt is a user's turn, for the chat template")
    parser.add_argument("--max_tokens", type=number(int, 1, 2**20), default=128, metavar="N", help="default: 128")
    parser.add_argument("--temperature", type=number(float, 0), metavar="T", help="0 is greedy")
    parser.add_argument("--top_k", type=number(int, 1), metavar="K", help="draw among the K likeliest tokens")
    parser.add_argument("--top_p", type=number(float, 1e-9, 1), metavar="P", help="or the fewest that add up to P")
    parser.add_argument("--seed", type=number(int, 0, 2**32 - 1), default=0, metavar="N", help="default: 0")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="text or a token that ends it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    if "" in args.stop:
        raise ConfigError("A --stop is empty. Give the text at which to stop.")

    from jaxlm.inference.completion import Completion
    from jaxlm.inference.generation import Generator, sampling_for
    from jaxlm.inference.saved import load_engine
    from jaxlm.plan.out_of_memory import advice_if_out_of_memory, ways_to_fit

    with messages_beside_output():
        saved = model_from(args)
        saved.require_decoder("jaxlm generate")
        completions = [Completion(saved, prompt, args.max_tokens, args.stop, args.chat) for prompt in args.prompt]
        sampling = sampling_for(saved.generation, args.temperature, args.top_k, args.top_p)
        with advice_if_out_of_memory("loading the model", lambda: ways_to_fit(args.dtype)):
            generator = Generator(load_engine(saved, args.dtype, most_replicas=len(completions)))
    streams = len(completions) == 1 and not args.json
    shown = 0

    def has_ended(number: int, ids: list[int]) -> bool:
        nonlocal shown
        completions[number].update(ids)
        text = completions[number].settled_text() if streams else ""
        if len(text) > shown:
            print(text[shown:], end="", flush=True)
            shown = len(text)
        return completions[number].has_stopped

    prompts = [each.prompt for each in completions]
    limits = [each.limit for each in completions]
    shorter = ["a lower --max_tokens", "a shorter --prompt"]
    if len(prompts) > 1:
        shorter.append("fewer prompts")
    with advice_if_out_of_memory(f"generating {max(limits):,} tokens", lambda: ways_to_fit(args.dtype, *shorter)):
        generator.generate(prompts, limits, has_ended, sampling, args.seed)
    if args.json:
        results = [
            dict(text=each.text, token_ids=each.token_ids, finish_reason="stop" if each.has_stopped else "length")
            for each in completions
        ]
        print(json.dumps(results[0] if len(results) == 1 else {"completions": results}))
    elif streams:
        print(completions[0].text[shown:])
    else:
        print("\n\n".join(f"[{i}] {each.text}" for i, each in enumerate(completions, 1)))
