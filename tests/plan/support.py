import transformers

from shardwise.plan import skeleton
from shardwise.plan.search import Planner
from shardwise.train.pretrained import add_lora
from shardwise.train.settings import Settings

SIZES = {
    "vocab_size": 1001,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def settings_for(folder, family="llama", config=None, **options):
    transformers.AutoConfig.for_model(family, **SIZES | (config or {})).save_pretrained(folder)
    defaults = {"precision": "bf16", "seq_len": 32, "micro_batch_tokens": 64}
    return Settings(model=str(folder), data="", out="", **defaults | options)


def planner_for(settings, **options):
    return Planner(skeleton.build(settings), settings, **options)


def real_model(settings):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(settings.model))
    return add_lora(model, settings) if settings.lora_rank else model
