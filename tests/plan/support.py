import transformers

from benchmarks.plan import SMALL, planner_of


def planner_for(folder, family="llama", config=None, **options):
    config = transformers.AutoConfig.for_model(family, **SMALL | (config or {}))
    return planner_of(config, folder, **{"ranks": 1, "seq_len": 32, "micro_batch_tokens": 64} | options)
