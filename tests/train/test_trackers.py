"""The real clients of Weights & Biases and MLflow, offline and with telemetry off."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.cli.commands import SHARDWISE, run
from tests.train.support import arguments, rows

READ_MLFLOW = """
import json, sys, mlflow
client = mlflow.MlflowClient(sys.argv[1])
(run,) = client.search_runs([client.get_experiment_by_name("shardwise").experiment_id])
history = lambda name: [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, name)]
losses = {name: history(name) for name in run.data.metrics}
print(json.dumps([losses, run.data.params]))
"""


@pytest.mark.timeout(600)
def test_a_resumed_run_goes_on_in_the_same_tracked_runs(settings, tmp_path, monkeypatch):
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (environment | dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"), str(tmp_path))).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    settings = replace(settings, eval_fraction=0.2)
    for steps, ranks in ((2, 2), (3, 1)):
        command = run(
            *SHARDWISE, *arguments(replace(settings, steps=steps)), "--report-to=wandb,mlflow", "--nproc", ranks
        )
        assert command.code == 0 and "Nothing more is reported" not in command.stderr, command.stderr
    out, losses = Path(settings.out), [row["loss"] for row in rows(settings)]

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    read = subprocess.run(
        [sys.executable, "-c", READ_MLFLOW, (out / "mlflow").as_uri()], capture_output=True, check=True, timeout=120
    )
    metrics, parameters = json.loads(read.stdout)
    assert sorted(metrics["train/loss"]) == [[step, loss] for step, loss in enumerate(losses, 1)]
    assert sorted(step for step, _ in metrics["eval/loss"]) == [0, 2, 3] and parameters["batch-size"] == "5"

    logs = list(out.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(logs) == 2 and len({log.name for log in logs}) == 1
    recorded = b"".join(log.read_bytes() for log in logs)
    assert b"train/loss" in recorded and all(repr(loss)[:12].encode() in recorded for loss in losses)
