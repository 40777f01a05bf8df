"""The strategy in tasks of srun and mpirun, and in ranks started by hand."""

import pytest

import shardwise as sw
from tests.comm.started import assert_as_one_process, by_hand, free_port, listeners, mpirun, srun, start
from tests.lightning import program

pytestmark = pytest.mark.slow


def _fit(init_first=False, **options):
    if init_first:
        sw.init()
    module = program.Line()
    program.fit(module, 4, **{"devices": 2, "strategy": "shardwise", "enable_progress_bar": False} | options)
    return dict(sw.full_state_dict(module)), {each.laddr.ip for each in listeners()}


def _fit_on_one_device(num_nodes):
    return _fit(devices=1, num_nodes=num_nodes)


@pytest.fixture(scope="module")
def plain():
    module = program.Line()
    program.fit(module, 8, devices=1, enable_progress_bar=False)
    return dict(module.state_dict())


@pytest.mark.parametrize(
    ("launcher", "job", "init_first"), [(srun, "a", False), (srun, "bash", True), (mpirun, "", True)]
)
def test_tasks_train_as_one_device_does(tmp_path, plain, launcher, job, init_first):
    job = {"MASTER_PORT": free_port(), "SLURM_JOB_NAME": job, "SLURM_NTASKS_PER_NODE": 2}
    assert_as_one_process(start(tmp_path, [launcher(rank, **job) for rank in range(2)], _fit, init_first), plain)


def test_two_nodes_on_a_loopback_address(tmp_path, plain):
    nodes = [each | {"NODE_RANK": each["RANK"], "LOCAL_RANK": 0} for each in by_hand()]
    assert_as_one_process(start(tmp_path, nodes, _fit_on_one_device, 2), plain)


@pytest.mark.parametrize("launcher", [srun, mpirun])
def test_tasks_that_lightning_overlooks_are_refused(tmp_path, launcher):
    tasks = [launcher(rank, SLURM_JOB_NAME="interactive") for rank in range(2)]
    assert all("would not train together" in message for message in start(tmp_path, tasks, _fit_on_one_device, 1))
