"""Reports to Weights & Biases and MLflow, through Accelerate's trackers. Only rank 0 makes them."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.launch.console import describe, say
from shardwise.train.folder import LogFiles, replace_text
from shardwise.train.settings import Settings

_PROJECT = "shardwise"
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
_WORLD_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


class Trackers:
    """One that cannot start ends the run before its first step. One that fails later is only dropped."""

    def __init__(self, files: LogFiles, run_name: str, settings: Settings, *, resumed: bool) -> None:
        from accelerate import PartialState
        from accelerate.utils import patch_environment

        os.environ.update(_NO_TELEMETRY | dict(os.environ))
        # The trackers need Accelerate's state, and it must not try to meet the other ranks.
        with patch_environment(**dict.fromkeys(_WORLD_SIZES, 1), LOCAL_RANK=-1):
            PartialState(cpu=True)
        self._files, self._run_name = files, run_name
        self._config = settings.as_config()
        self._trackers: dict[str, Any] = {}
        self._run_ids: dict[str, str] = {}
        with suppress(OSError, ValueError):
            self._run_ids = json.loads(files.tracker_ids.read_text()) if resumed else {}
        for name in settings.report_to:
            try:
                self._trackers[name] = {"wandb": self._start_wandb, "mlflow": self._start_mlflow}[name]()
            except Exception as error:  # Each client raises its own.
                self.close()
                raise ShardwiseError(f"--report-to {name} could not start: {describe(error)}") from error
        replace_text(files.tracker_ids, json.dumps(self._run_ids) + "\n")

    def log(self, values: dict[str, float], step: int) -> None:
        # MLflow would otherwise make each step wait for its server.
        options: dict[str, dict[str, bool]] = {"mlflow": {"synchronous": False}}
        self._each(lambda name, tracker: tracker.log(values, step=step, **options.get(name, {})))

    def close(self) -> None:
        self._each(lambda _, tracker: tracker.finish())

    def _each(self, act: Callable[[str, Any], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                act(name, tracker)
            except Exception as error:
                del self._trackers[name]
                say(f"Nothing more is reported to {name}, which failed: {describe(error)}")

    def _start_wandb(self) -> Any:
        from accelerate.tracking import WandBTracker

        name = os.environ.get("WANDB_NAME", self._run_name)
        earlier = {"id": self._run_ids["wandb"], "resume": "allow"} if "wandb" in self._run_ids else {}
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        tracker = WandBTracker(project, name=name, dir=self._files.path, settings={"console": "off"}, **earlier)
        tracker.start()
        tracker.store_init_configuration(self._config)
        self._run_ids["wandb"] = tracker.tracker.id
        return tracker

    def _start_mlflow(self) -> Any:
        from accelerate.tracking import MLflowTracker

        if not os.environ.get("MLFLOW_TRACKING_URI"):
            os.environ["MLFLOW_TRACKING_URI"] = self._files.mlflow.resolve().as_uri()
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        earlier = self._run_ids.get("mlflow")
        self._keep_mlflow_folders()
        tracker = MLflowTracker(_PROJECT, run_id=earlier, run_name=self._run_name)
        try:
            tracker.start()
        except Exception as error:
            if earlier is None or getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            del self._run_ids["mlflow"]  # It was on another server.
            return self._start_mlflow()
        if not tracker.tracker.data.params:  # MLflow lets no parameter change.
            tracker.store_init_configuration({name: str(value) for name, value in self._config.items()})
        self._run_ids["mlflow"] = tracker.tracker.info.run_id
        self._keep_mlflow_folders()
        return tracker

    def _keep_mlflow_folders(self) -> None:
        """MLflow passes over a run that lacks one of its folders, and a bucket keeps none that is empty."""
        for run in self._files.mlflow.glob(f"*/{self._run_ids['mlflow']}") if "mlflow" in self._run_ids else ():
            for name in ("metrics", "params", "artifacts"):
                (run / name).mkdir(exist_ok=True)
            (run / "artifacts" / ".keep").touch()
