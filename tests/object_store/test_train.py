"""`shardwise train`, `grpo` and `export` with nothing but a bucket, held to the same run on a disk."""

import json
import os
import shutil
import signal
import socket
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.torch import load, load_file

from shardwise import CheckpointError, ShardwiseError
from shardwise.checkpoint.storage import lock_for
from shardwise.cli import main
from shardwise.comm.identity import set_job_id
from shardwise.grpo.job import GrpoJob
from shardwise.grpo.settings import GrpoSettings
from shardwise.train.data import DataWarnings, open_source
from shardwise.train.folder import RunFolder
from shardwise.train.job import Job
from shardwise.train.logs import logs_of
from shardwise.train.pretrained import Pretrained
from tests.cli.commands import SHARDWISE, TORCHRUN, Command, run
from tests.grpo.conftest import REWARD
from tests.support.buckets import with_variables
from tests.support.s3_servers import KEY, SECRET
from tests.train.conftest import base  # noqa: F401
from tests.train.support import arguments, assert_matches_oracle, rows, run_and_listen
from tests.train.test_phases import run_struck


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """No URL may leave a folder behind, such as `s3:`."""
    (folder := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    yield
    assert not os.listdir(folder)


@pytest.fixture
def local(base, tmp_path):  # noqa: F811
    return replace(base, out=str(tmp_path / "out"))


@pytest.fixture
def remote(local, bucket):
    bucket.put("chat.jsonl", Path(local.data).read_bytes())
    model = bucket.upload(Path(local.model), "tiny")
    return replace(local, model=model, data=bucket.url("chat.jsonl"), out=bucket.url("run"))


@pytest.fixture
def train(ranks, bucket):
    def on(size, settings, before=None, kind=Job):
        cache = os.environ["HF_DATASETS_CACHE"]
        return ranks.run(size, with_variables, bucket.variables, run_and_listen, settings, cache, before, kind)[0]

    return on


@pytest.fixture
def fetched(bucket, local, tmp_path):
    """The bucket's run, copied to a new folder."""
    folders = (tmp_path / f"copy-{number}" for number in count())
    return lambda **changes: replace(local, out=str(bucket.download("run", next(folders))), **changes)


def figures(settings):
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows(settings)]


def assert_same_run(first, second, folder="model"):
    assert figures(first) == figures(second) != []
    assert rows(first, "eval.jsonl") == rows(second, "eval.jsonl")
    one, other = (load_file(next(Path(each.out, folder).glob("*.safetensors"))) for each in (first, second))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def assert_no_secrets(bucket, *said):
    written = [bucket.get(key) for key in bucket.objects()] + [text.encode() for text in said]
    for secret in (KEY, SECRET, bucket.variables["AWS_ENDPOINT_URL"].removeprefix("http://")):
        assert not any(secret.encode() in each for each in written)


def host(folder):
    """Where a process has nothing of another's."""
    names = ("cwd", "HOME", "HF_DATASETS_CACHE", "XDG_CACHE_HOME", "TMPDIR")
    for name in names:
        (folder / name).mkdir(parents=True)
    return {name: str(folder / name) for name in names}


def two_hosts(stack, folder, settings):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    agent = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    start = partial(Command, GLOO_SOCKET_IFNAME="lo")
    program = ["-m", "shardwise", *arguments(settings)]
    return [stack.enter_context(start(*agent, f"--node-rank={n}", *program, **host(folder / str(n)))) for n in (0, 1)]


def hold_at(bucket, part):
    """Keep the first put of a key with `part` in it from the server until the second event is set."""
    reached, released = threading.Event(), threading.Event()

    def rule(request):
        if request.method == "PUT" and part in request.key and not reached.is_set():
            reached.set()
            released.wait(240)

    bucket.proxy.rule = rule
    return reached, released


@pytest.mark.timeout(900)
def test_two_hosts_are_killed_and_two_others_resume_through_503s(bucket, local, remote, train, fetched, tmp_path):
    options = {"save_every": 2, "eval_fraction": 0.2, "eval_every": 2, "keep_best": True, "tensorboard": True}
    local, remote = replace(local, **options), replace(remote, **options)
    reached, _ = hold_at(bucket, "checkpoints/step-00000006")
    with ExitStack() as stack:
        first = two_hosts(stack, tmp_path / "first", remote)
        first[0].wait_until(reached.is_set)
    assert [each.code for each in first] == [-signal.SIGKILL] * 2

    requests = count()
    bucket.proxy.rule = lambda request: 503 if next(requests) % 7 == 0 else None
    with ExitStack() as stack:
        second = [each.finish() for each in two_hosts(stack, tmp_path / "second", remote)]
    assert [each.code for each in second] == [0, 0], second[0].stderr
    assert "Resuming from step 4." in second[0].stderr

    assert train(2, local).code == 0
    assert_same_run(copy := fetched(), local)
    assert Path(copy.out, "loss.png").exists() and len(os.listdir(Path(copy.out, "tensorboard"))) == 2
    assert_no_secrets(bucket, *(each.stderr + each.stdout for each in first + second))
    assert not [*tmp_path.glob("*/[01]/cwd/*"), *tmp_path.glob("second/*/TMPDIR/shardwise*")]
    assert not list(tmp_path.glob("*/[01]/**/*.safetensors"))


def test_a_run_moves_from_a_disk_to_a_bucket_and_back(bucket, local, remote, train, fetched):
    options = {"lora_rank": 2, "save_every": 1, "keep": 2, "eval_fraction": 0.2, "eval_every": 1}
    assert train(1, replace(local, steps=2, **options)).code == 0
    bucket.upload(Path(local.out), "run")
    outcome = train(2, replace(remote, steps=4, keep_best=True, **options))
    assert "Resuming from step 2." in outcome.said and outcome.code == 0, outcome.error
    outcome = train(1, back := fetched(**options))
    assert "Resuming from step 4." in outcome.said and outcome.code == 0, outcome.error
    assert_matches_oracle(back)


def test_the_best_step_is_adopted_and_exported_and_starts_another_run(bucket, local, remote, train, fetched, tmp_path):
    options = {"save_every": 1, "eval_fraction": 0.2, "eval_every": 1}
    for each in (local, remote):
        assert train(1, replace(each, steps=3, **options)).code == 0
        assert train(1, replace(each, steps=4, lr=0.0, keep_best=True, **options)).code == 0
    assert_same_run(fetched(), local)
    assert json.loads(bucket.get("run/best-held-out/best.json"))["step"] < 4

    export = [*SHARDWISE, "export", remote.out, "--step=best", "--out", bucket.url("best")]
    assert (command := run(*export)).code == 0, command.stderr
    exports = (load(bucket.get(f"{folder}/model.safetensors")) for folder in ("best", "run/model"))
    torch.testing.assert_close(*exports, rtol=0, atol=0)
    assert "not an empty folder" in run(*export).stderr

    again = replace(local, model=f"{local.out}/model", out=str(tmp_path / "again"), steps=2)
    assert train(1, replace(again, model=bucket.url("best"))).code == 0
    assert_matches_oracle(again)
    assert "would replace MODEL" in train(1, replace(remote, model=bucket.url("run/model/"))).error


@pytest.mark.slow
def test_a_config_in_the_bucket_with_no_checkpoints_and_whole_weights(bucket, local, remote, fetched, capsys):
    torch.save(transformers.AutoModelForCausalLM.from_pretrained(local.model).state_dict(), "weights")
    bucket.put("tiny/pytorch_model.bin", Path("weights").read_bytes())
    bucket.delete("tiny/model.safetensors")
    os.remove("weights")
    config = {"model": remote.model, "data": [bucket.url("ch*.jsonl")], "out": remote.out, "keep": 0, "profile": True}
    config |= {"steps": 7, "batch-size": 5, "lr": 1e-3, "chat-template": bucket.url("tiny/chat_template.jinja")}
    bucket.put("run.yaml", json.dumps(config).encode())
    command = run(*SHARDWISE, "train", "--config", bucket.url("run.yaml"), "--nproc=2")
    assert command.code == 0 and f"is in {remote.out}/trace.json" in command.stderr, command.stderr
    assert_matches_oracle(fetched())
    assert bucket.objects("run/trace.json") and not bucket.objects("run/checkpoints")
    assert main(["train", "--config", f"{remote.out}/resolved-config.yaml", "--nproc=2"]) == 0
    assert "already finished" in capsys.readouterr().err


def test_the_next_rank_0_writes_the_lines_that_a_killed_one_had_not_uploaded(bucket, remote, fetched):
    options = {"copies": 2, "save_every": 5, "eval_fraction": 0.2}
    asked, ended = count(), threading.Event()
    with Command(*SHARDWISE, *arguments(replace(remote, **options)), "--nproc=2") as command:

        def rule(request):
            if request.method == "PUT" and request.key == "run/metrics.jsonl" and next(asked) == 0:
                command.rank(0).kill()
                ended.set()
                return 503

        bucket.proxy.rule = rule
        assert command.finish().code == 0 and ended.is_set(), command.stderr
    assert_matches_oracle(copy := fetched(**options))
    assert [row["world_size"] for row in rows(copy)] == [2] * 5 + [1] * 2
    assert [row["step"] for row in rows(copy, "eval.jsonl")] == [0, 7]


@pytest.mark.slow
@pytest.mark.parametrize(
    "phase",
    ["taking the folder", "first copies", "first record", "first evaluation", "last checkpoint", "export", "plot"],
)
def test_rank_0_of_two_copies_is_killed_in_any_phase(bucket, remote, train, fetched, tmp_path, phase):
    options = {"steps": 3, "copies": 2, "eval_fraction": 0.2}
    codes = run_struck(
        replace(remote, **options), 2, 0, phase, signal.SIGKILL, str(tmp_path / "fired"), bucket.variables
    )
    assert codes == [-signal.SIGKILL, 0]
    assert_matches_oracle(copy := fetched(**options))
    assert [row["step"] for row in rows(copy, "eval.jsonl")] == [0, 3]
    assert "already finished" in train(1, replace(remote, **options)).said


@pytest.mark.slow
def test_a_run_that_diverges_goes_on_at_a_lower_rate(remote, train, fetched):
    assert train(1, replace(remote, steps=2, save_every=1)).code == 0
    error = train(1, replace(remote, steps=3, lr=1e4, save_every=1)).error
    assert "step-00000003/shardwise.json.diverged" in error and "resumes from step-00000002" in error
    assert train(1, replace(remote, steps=4)).code == 0
    assert_matches_oracle(fetched(steps=4))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_trackers_go_on_from_another_host(bucket, remote, fetched, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for steps in (2, 3):
        argv = [*arguments(replace(remote, steps=steps)), "--report-to=wandb,mlflow"]
        command = run(*SHARDWISE, *argv, **offline, **host(tmp_path / f"host-{steps}"))
        assert command.code == 0 and "Nothing more is reported" not in command.stderr, command.stderr
    out = Path((copy := fetched()).out)
    (logged,) = out.glob("mlflow/*/*/metrics/train/loss")
    assert [float(line.split()[1]) for line in logged.read_text().splitlines()] == [row["loss"] for row in rows(copy)]
    logs = list(out.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(logs) == 2 and len({log.name for log in logs}) == 1
    assert_no_secrets(bucket)


@pytest.mark.slow
def test_grpo_resumes_in_a_bucket(bucket, local, remote, train, fetched, tmp_path):
    (tmp_path / "score.py").write_text(REWARD)
    prompts = "".join(json.dumps({"prompt": f"w{number} w1"}) + "\n" for number in range(4))
    (tmp_path / "prompts.jsonl").write_text(prompts)
    bucket.put("prompts/all.jsonl", prompts.encode())
    options = {"reward": f"{tmp_path}/score.py:varied", "batch_size": 2, "max_new_tokens": 4}
    options |= {"generations": 4, "eval_fraction": 0.25, "eval_every": 1, "keep_best": True, "updates": 2}
    unbroken = GrpoSettings(model=local.model, data=str(tmp_path / "prompts.jsonl"), out=local.out, steps=3, **options)
    moved = replace(unbroken, model=remote.model, data=bucket.url("prompts"), out=remote.out)
    for each in (unbroken, replace(moved, steps=1), moved):
        assert (outcome := train(1, each, kind=GrpoJob)).code == 0, outcome.error
    assert_same_run(copy := fetched(), unbroken)
    for name in ("sampled-completions.jsonl", "eval-completions.jsonl"):
        ours, theirs = ([row | {"origin": ""} for row in rows(each, name)] for each in (copy, unbroken))
        assert ours == theirs != []


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json"])
def test_a_job_that_is_replaced_in_mid_put_overwrites_nothing(bucket, name):
    def start_job():
        set_job_id(None)
        (lock := lock_for(RunFolder(bucket.url("run")).path)).take()
        (logs := logs_of(RunFolder(bucket.url("run"), lock.confirm))).open()
        return lock, logs

    def write(logs, text):
        if name == "run.json":
            return logs.folder.write_json(logs.folder.path / name, {"by": text})
        with logs.files.metrics.open("a") as file:
            file.write(text)
        return logs.publish()

    def write_late():
        with pytest.raises(CheckpointError, match="has lost") as refusal:
            write(old, "late")
        refusals.append(refusal)

    old_lock, old = start_job()
    write(old, "first")
    (reached, released), refusals = hold_at(bucket, name), []
    (stalled := threading.Thread(target=write_late)).start()
    assert reached.wait(60)
    bucket.delete("run/.shardwise-lease")  # As if it had run out.
    new_lock, new = start_job()
    write(new, "first")
    successors = bucket.get(f"run/{name}")
    released.set()
    stalled.join()
    assert refusals and bucket.get(f"run/{name}") == successors
    for close in (old.discard, new.discard, old_lock.close, new_lock.close):
        close()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_frozen_job_that_wakes_after_its_successor_changes_nothing(bucket, remote, fetched, tmp_path):
    remote = replace(remote, save_every=2)
    reached, released = hold_at(bucket, "checkpoints/step-00000004")
    with Command(*SHARDWISE, *arguments(replace(remote, steps=10**6)), **host(tmp_path / "old")) as old:
        old.wait_until(reached.is_set)
        old.process.send_signal(signal.SIGSTOP)
        new = run(*SHARDWISE, *arguments(remote), **host(tmp_path / "new"))
        assert new.code == 0 and "Resuming from step 2." in new.stderr, new.stderr
        left = {key: bucket.get(key) for key in bucket.objects("run/") if "/.shardwise-" not in key}
        released.set()
        old.process.send_signal(signal.SIGCONT)
        assert old.finish().code == 1 and ("has lost" in old.stderr or "Another job" in old.stderr), old.stderr
    assert left == {key: bucket.get(key) for key in left}
    assert_matches_oracle(fetched())


def test_a_model_in_several_files_has_the_fingerprint_of_its_copy_on_a_disk(bucket, local, tmp_path):
    shutil.copytree(local.model, folder := tmp_path / "parts", ignore=shutil.ignore_patterns("*.safetensors"))
    transformers.AutoModelForCausalLM.from_pretrained(local.model).save_pretrained(folder, max_shard_size="8KB")
    model = Pretrained.find(bucket.upload(folder, "parts"))
    assert len(model.weight_files) > 1 and model.fingerprint() == Pretrained.find(str(folder)).fingerprint()
    bucket.delete(model.weight_files[0].key)
    with pytest.raises(ShardwiseError, match="which its index names"):
        Pretrained.find(model.name)


def test_a_dropped_rank_0_leaves_the_logs_to_the_next(bucket):
    dropped, kept = (logs_of(RunFolder(bucket.url("run"))) for _ in range(2))
    for logs, text in ((dropped, "dropped"), (kept, "kept")):
        logs.open()
        logs.files.metrics.write_text(text)
    for logs in (kept, dropped):
        logs.publish()
        logs.discard()
    assert bucket.get("run/metrics.jsonl") == b"kept"


def test_a_timed_upload_does_not_wait_for_an_outage(bucket, monkeypatch):
    monkeypatch.setattr("shardwise.train.logs._UPLOAD_SECONDS", 0)
    (logs := logs_of(RunFolder(bucket.url("run")))).open()
    logs.files.metrics.write_text("line")
    for fault, expected in ((503, []), (None, ["run/metrics.jsonl"])):
        bucket.proxy.rule = lambda request, fault=fault: fault
        logs.before_step()
        assert bucket.objects("run/metrics") == expected
    logs.discard()


@pytest.mark.slow
def test_steps_make_no_requests(bucket, remote, train):
    counts = []
    for steps in (1, 2, 12):  # The first fills the caches.
        before = len(bucket.proxy.requests)
        assert train(1, replace(remote, steps=steps, keep=0, out=bucket.url(f"run-{steps}"))).code == 0
        counts.append(len(bucket.proxy.requests) - before)
    assert counts[2] < counts[1] + 10


def test_changed_data_or_weights_are_noticed_and_a_failure_is_not_blamed_on_them(bucket, remote, train):
    assert train(1, replace(remote, steps=1)).code == 0
    for key, expected in (("chat.jsonl", "on other data"), ("tiny/model.safetensors", "of another model")):
        original = bucket.get(key)
        bucket.put(key, original.replace(b"w1 ", b"w2 ") if key == "chat.jsonl" else original[:-1] + b"\1")
        assert expected in train(1, remote).error
        bucket.put(key, original)

    for key in ("chat.jsonl", "tiny/config.json", "tiny/model.safetensors", "run/run.json"):
        shutil.rmtree(os.environ["HF_DATASETS_CACHE"], ignore_errors=True)
        bucket.proxy.rule = lambda request, key=key: 403 if (request.method, request.key) == ("GET", key) else None
        with pytest.raises((ShardwiseError, OSError), match=f"^A request for {bucket.url(key)} failed") as failure:
            Job.prepare(remote).recipe()
        assert_no_secrets(bucket, str(failure.value))


CARD = """---
configs:
- config_name: small
  data_files: [{split: train, path: "parts/b*"}]
---
"""


@pytest.mark.parametrize(
    "name", ["plain", "plain@test", "plain@train[:1]+test", "plain/c.parquet", "carded:small", "plain/", "bad"]
)
def test_a_url_gives_the_rows_and_the_errors_of_a_path(bucket, tmp_path, name):
    texts = {"plain/a.txt": "a", "plain/sub/b.csv": "text\nb", "plain/test.jsonl": '{"text": "t"}', "plain/.x.txt": "x"}
    texts |= {"plain/p.png": "p", "carded/README.md": CARD, "carded/parts/a.txt": "a", "carded/parts/b.txt": "b"}
    texts |= {"bad/rows.jsonl": '{"text": "a"}\n{"text', "plain/old/metrics.jsonl": '{"step": 1}'}
    texts["plain/spark.json/part-0.json"] = '{"text": "s"}'
    recipe = dict.fromkeys(("model", "model_fingerprint", "data", "data_fingerprint", "steps", "fixed", "adjustable"))
    texts["plain/old/run.json"] = json.dumps({"shardwise_run": recipe, "finished": False})
    for file, text in texts.items():
        (path := tmp_path / "data" / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    pq.write_table(pa.table({"text": ["c"]}), tmp_path / "data/plain/c.parquet")
    bucket.upload(tmp_path / "data", "data")
    for marker in ("empty", "spark.json", "empty.json"):
        bucket.put(f"data/plain/{marker}/", b"")

    def read(root):
        try:
            warnings = DataWarnings()
            found = [str(row.origin) for row in open_source(f"{root}/{name}").rows(warnings)] + warnings.notes()
        except ShardwiseError as error:
            found = [str(error)]
        return [line.replace(root, "") for line in found]

    assert read(bucket.url("data")) == read(str(tmp_path / "data")) != []
    before = len(bucket.proxy.requests)
    read(bucket.url("data"))
    assert {request.key for request in bucket.proxy.requests[before:] if request.method == "GET"} <= {
        *("", "data/plain/old/run.json")
    }


def test_a_pattern_is_expanded_as_by_a_shell(bucket, remote):
    for key in ("sets/b.jsonl", "sets/a.jsonl", "sets/.c.jsonl", "sets/deep/d.jsonl"):
        bucket.put(key, bucket.get("chat.jsonl"))
    job = Job.prepare(replace(remote, data=bucket.url("sets/*.jsonl"), eval_data=bucket.url("*/*/d.jsonl")))
    assert [source.path for source in job.settings.sources] == [bucket.url(f"sets/{name}.jsonl") for name in "ab"]
    assert list(job.corpus.held_out_parts) == [bucket.url("sets/deep/d.jsonl")]
    for changes, expected in (
        ({"data": bucket.url("sets/*.csv")}, "no object or folder matches"),
        ({"data": {"path": bucket.url("sets/*"), "weight": 2}}, "one `weight`"),
        ({"data": bucket.url("sets/none.jsonl")}, "no such object"),
        ({"data": bucket.url("sets"), "out": bucket.url("sets/run")}, "lies inside"),
        ({"model": bucket.url("sets")}, "has no config.json"),
    ):
        with pytest.raises(ShardwiseError, match=expected):
            Job.prepare(replace(remote, **changes))


def test_names_that_something_else_has_taken_are_refused(bucket, remote, capsys):
    bucket.put("run/metrics.jsonl", b"theirs")
    assert main(arguments(remote)) == 1
    assert "holds metrics.jsonl, which no run" in capsys.readouterr().err
    assert bucket.objects("run/") == ["run/metrics.jsonl"]


@pytest.mark.parametrize(
    "line",
    [
        "train URL d --out o",
        "train m URL --out o",
        "train m d --out URL",
        "train m d --out o --eval-data URL",
        "train m d --out o --chat-template URL",
        "train --config URL",
        "grpo m d --reward r.py:f --out URL",
        "export URL --out o",
        "export r --out URL",
        "export r --out o --model URL",
    ],
)
def test_a_bad_url_is_refused_at_the_start_and_not_quoted(bucket, line, capsys):
    for url, expected in (("s4://bucket/x", "does not know s4://"), (f"s3://{KEY}:{SECRET}@b/x", "no credentials")):
        assert main(line.replace("URL", url).split()) == 1
        assert expected in (said := capsys.readouterr().err) and SECRET not in said
    assert not bucket.proxy.requests


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("grpo m d --out o --reward URL.py:f", "--reward cannot be a URL"),
        ("plan URL --ranks 2", "MODEL of `shardwise plan`"),
        ("run URL.py", "SCRIPT cannot be a URL"),
        ("export r --out o URL", "unrecognized arguments: s3://...@b/x"),
    ],
)
def test_an_option_that_takes_no_url_says_so(bucket, line, expected, capsys):
    with pytest.raises(SystemExit):
        raise SystemExit(main(line.replace("URL", f"s3://{KEY}:{SECRET}@b/x").split()))
    assert expected in (said := capsys.readouterr().err) and SECRET not in said
