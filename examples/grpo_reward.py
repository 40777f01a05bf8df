"""The reward of `make demo-grpo`. `answer` is a column of the prompts file."""

from difflib import SequenceMatcher


def closeness(completion: str, answer: str) -> float:
    """1 for the right word and nothing else. Less for each letter that is missing or extra, so near misses count.

    It is divided by the number of words. Otherwise the model tends to settle for repeating all three.
    """
    return SequenceMatcher(None, completion.strip().lower(), answer).ratio() / max(len(completion.split()), 1)
