"""Imported once by the fork server, so that a new rank starts in milliseconds."""

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.modeling_utils
import transformers.models.llama.modeling_llama  # noqa: F401

import shardwise.checkpoint
import shardwise.elastic
import shardwise.optim
import shardwise.train.start  # noqa: F401
