"""Checking what the user asks `generate` for, and what the engine answers."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.rollout.protocol import Completion, Sampling

_SEEDS = 1 << 62  # vLLM takes signed 64 bits, and a completion's index is still to be added.
_URL = re.compile(r"(https?://([\w.-]+|\[[\w:.%]+])(:(?P<port>[0-9]+))?(/[^\s?#,]*?)??)(/v1)?/*")


def whole_number(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ShardwiseError(f"{name} is a whole number, {least} or more, not {value!r}.")
    return int(value)


def checked_sampling(
    vocabulary: int, *, max_new_tokens: Any, temperature: Any, n: Any, top_p: Any, top_k: Any, stop_token_ids: Any
) -> Sampling:
    if not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
        raise ShardwiseError(f"temperature is a positive number, or 0 for greedy decoding, not {temperature!r}.")
    if not isinstance(top_p, Real) or not 0 < float(top_p) <= 1:
        raise ShardwiseError(f"top_p is above 0 and at most 1, not {top_p!r}.")
    return Sampling(
        max_new_tokens=whole_number("max_new_tokens", max_new_tokens),
        temperature=float(temperature),
        n=whole_number("n", n),
        top_p=float(top_p),
        top_k=None if top_k is None else whole_number("top_k, unless None,", top_k),
        stop_token_ids=tuple(sorted(set(_token_ids("stop_token_ids", stop_token_ids, vocabulary)))),
    )


def checked_prompts(prompts: Any, vocabulary: int) -> list[list[int]]:
    if not _is_list_like(prompts):
        raise ShardwiseError(f"prompts is a list of lists of token ids, not a {type(prompts).__name__}.")
    checked = [_token_ids(f"Prompt {index}", prompt, vocabulary) for index, prompt in enumerate(prompts)]
    if [] in checked:
        raise ShardwiseError(f"Prompt {checked.index([])} is empty. Give it a token to start from, such as BOS.")
    return checked


def checked_urls(given: Any) -> list[str] | None:
    """The servers that `Rollout`'s `engine` names, or None if it is an engine."""
    if not isinstance(given, str | list | tuple):
        return None
    urls = []
    for text in [given] if isinstance(given, str) else given:
        url = _URL.fullmatch(text) if isinstance(text, str) else None
        if url is None or not 0 < int(url["port"] or 80) < 2**16:  # It is not quoted, as it may hold a password.
            raise ShardwiseError(
                "A server's URL is http://HOST:PORT or https://HOST:PORT, with no credentials or query. "
                "Its key goes in VLLM_API_KEY. Several URLs go in a list."
            )
        urls.append(url[1])
    if not urls:
        raise ShardwiseError("The list of servers is empty. Give at least one URL.")
    return list(dict.fromkeys(urls))


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ShardwiseError(f"{name} is a positive number, not {value!r}.")
    return float(value)


def checked_seeds(seeds: Any, prompts: int) -> list[int] | None:
    if seeds is None:
        return None
    seeds = seeds.tolist() if hasattr(seeds, "tolist") else seeds
    checked = [whole_number("A seed", seed, least=0) for seed in seeds] if _is_list_like(seeds) else None
    if checked is None or len(checked) != prompts:
        raise ShardwiseError(f"seeds is a list with one whole number for each of the {prompts} prompts, or None.")
    return [seed % _SEEDS for seed in checked]


def _is_list_like(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _token_ids(what: str, given: Any, vocabulary: int) -> list[int]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if not _is_list_like(given):
        raise ShardwiseError(
            f"{what} must be a list of token ids, such as tokenizer(text).input_ids, not a {type(given).__name__}."
        )
    tokens = [token.tolist() if hasattr(token, "tolist") else token for token in given]
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise ShardwiseError(
                f"{what} has {token!r}, and this model's token ids are whole numbers from 0 to {vocabulary - 1}. "
                "Use the model's own tokenizer."
            )
    return tokens


def check_answer(completions: Sequence[Completion], prompts: int, n: int) -> None:
    if [each.prompt_index for each in completions] != [index // n for index in range(prompts * n)]:
        raise ShardwiseError(
            f"The engine gave {len(completions)} completions for {prompts} prompts. Its generate must return {n} "
            "for each, prompt by prompt."
        )
    for each in completions:
        if not each.tokens or len(each.tokens) != len(each.logprobs):
            raise ShardwiseError("The engine's completions must have tokens, and one log-probability for each.")
        if not all(map(math.isfinite, each.logprobs)):
            raise ShardwiseError(
                "The engine's log-probabilities are not finite. If training has diverged, go back to a checkpoint; "
                "if the model overflows in float16, use bfloat16."
            )
