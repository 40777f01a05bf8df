"""The Trainer in tasks of a bare srun."""

import pytest

import shardwise as sw
from tests.comm.started import assert_as_one_process, free_port, listeners, srun, start
from tests.hf.support import causal_trainer

pytestmark = pytest.mark.slow


def _train(tiny, out, *, init_first=False, enable=True):
    if init_first:
        sw.init()
    trainer = causal_trainer(tiny, out)
    (sw.hf.enable(trainer) if enable else trainer).train()
    return dict(sw.full_state_dict(trainer.model)), {each.laddr.ip for each in listeners()}


def _init_then_train(tiny, out):
    return _train(tiny, out, init_first=True)


def _train_plainly(tiny, out):
    return _train(tiny, out, enable=False)


def _tasks():
    port = free_port()
    return [srun(rank, MASTER_PORT=port, OMP_NUM_THREADS=1) for rank in range(2)]


def test_after_init_the_tasks_train_as_one_process_does(tiny, tmp_path):
    (tmp_path / "plain").mkdir()
    ((plain, _),) = start(tmp_path / "plain", [{}], _train_plainly, tiny, tmp_path / "plain")
    assert_as_one_process(start(tmp_path, _tasks(), _init_then_train, tiny, tmp_path), plain)


def test_a_trainer_that_believes_it_is_alone_is_refused(tiny, tmp_path):
    assert all("call shardwise.init() before" in each for each in start(tmp_path, _tasks(), _train, tiny, tmp_path))
