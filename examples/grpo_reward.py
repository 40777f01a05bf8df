"""Reward functions for `shardwise grpo`. `make demo-grpo` uses the first. `answer` is a column of the prompts file."""

from difflib import SequenceMatcher


def closeness(completion: str, answer: str) -> float:
    """1 for the right word and nothing else. Less for each letter that is missing or extra, so near misses count.

    It is divided by the number of words. Otherwise the model tends to settle for repeating all three.
    """
    return SequenceMatcher(None, completion.strip().lower(), answer).ratio() / max(len(completion.split()), 1)


def brevity(completion_ids: list[list[int]]) -> list[float]:
    """More for fewer tokens. This function has TRL's form: one call scores a list of completions."""
    return [1 / max(len(ids), 1) for ids in completion_ids]
