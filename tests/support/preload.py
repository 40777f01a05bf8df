"""Imported once by the fork server: what most ranks and commands would otherwise import for themselves.

Nothing here may read a variable that tells ranks apart, as Lightning does with RANK, since a fork would keep the value.
"""

import botocore.session  # noqa: F401
import matplotlib.backends.backend_agg
import matplotlib.figure  # noqa: F401
import pandas  # noqa: F401
import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch._inductor.compile_fx  # noqa: F401 (peft imports bitsandbytes, whose decorators import this.)
import transformers.modeling_utils
import transformers.models.auto.modeling_auto
import transformers.models.auto.tokenization_auto
import transformers.models.llama.modeling_llama  # noqa: F401

import shardwise.checkpoint.formats.native
import shardwise.cli
import shardwise.elastic
import shardwise.optim
import shardwise.train.start  # noqa: F401
from shardwise.engine.modules.saving import patch_saving

patch_saving()  # The first `shard` would. It visits every module, so a fork would copy most of the server's pages.
