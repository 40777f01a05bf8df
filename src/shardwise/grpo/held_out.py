"""The reward on prompts that are not trained on."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

from shardwise import comm
from shardwise.errors import ShardwiseError
from shardwise.grpo.sampler import Sampler
from shardwise.grpo.scoring import Scored, Scorer
from shardwise.train.data import Prompt
from shardwise.train.evaluation import Evaluation


def evaluate(sampler: Sampler, scorer: Scorer, parts: Mapping[str, Sequence[Prompt]], step: int) -> Evaluation:
    """Collective. The prompts are sampled as those of training are, and no more of them at once."""
    settings = sampler.settings
    size = max(settings.batch_size, comm.world().size)
    chunks = [
        (source, range(len(part))[at : at + size]) for source, part in parts.items() for at in range(0, len(part), size)
    ]
    with sampler.rollout:
        drawn = [sampler.episodes(sampler.share_of_held_out(parts[source], places)) for source, places in chunks]

    # As in training, the engine is asleep by now, for a reward function may need the device's memory.
    by_source = {source: Scored(settings.generations, [], []) for source in parts}
    for (source, _), episodes in zip(chunks, drawn, strict=True):
        scored, whole = scorer.score(episodes, step), by_source[source]
        whole.measures.extend(scored.measures)
        whole.samples.extend(scored.samples[: settings.log_samples - len(whole.samples)])
    together = Scored(settings.generations, list(chain(*(each.measures for each in by_source.values()))), [])
    if not step and settings.keeps_best and math.isnan(together.figures()["reward"]):
        raise ShardwiseError(
            "The reward functions gave None or NaN for every held-out completion, so --keep-best and --patience have "
            "nothing to go by. Give the held-out rows what the functions need, or leave out those options."
        )
    return Evaluation(
        together.figures(),
        {source: each.figures()["reward"] for source, each in by_source.items()},
        [row for each in by_source.values() for row in each.samples],
    )
