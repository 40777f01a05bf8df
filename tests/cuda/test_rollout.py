"""Publishing from the device straight after a step, and making a server's weights on it."""

import torch

import shardwise as sw
from shardwise.rollout.trainer import Trainer
from shardwise.rollout.updates.mirror import Mirror
from shardwise.rollout.updates.publisher import Publisher
from shardwise.rollout.updates.recipes import weights_from
from tests.rollout.support import PROMPTS, build, with_lora
from tests.rollout.test_updates import BF16, assert_same, gathered


def _publishes(folder):
    device = sw.init()
    for model, options in ((build(), {"offload": True}), (with_lora(build()), {})):
        sw.shard(model, **options)
        optimizer = sw.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)
        published, mirror = Publisher(Trainer(model), folder, BF16), Mirror()
        tokens = torch.tensor(PROMPTS[:1], device=device)
        for version in (1, 2):
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            published.publish(version)
            mirror.fetch(folder, published.chain)
            assert_same(dict(weights_from(mirror.manifest.recipes, mirror.tensors, device)), gathered(model, BF16))


def test_a_mirror_follows_a_trainer_on_the_device(gpus, tmp_path):
    gpus.run(2, _publishes, tmp_path)
