"""Real vLLM servers that follow a trainer. `make test-vllm` installs vLLM and runs these."""

import asyncio
import itertools
import json
import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest
import requests
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.rollout import Completion
from shardwise.rollout.remote.fleet import Fleet
from shardwise.rollout.remote.server import Server
from shardwise.rollout.server import SWAP_HEADER
from shardwise.rollout.updates.manifest import Label
from shardwise.rollout.updates.publisher import Publisher
from tests.rollout.servers import KEY, VllmServer
from tests.rollout.support import PROMPTS, assert_from, assert_greedy, build, own_prompts, pair, with_lora
from tests.rollout.test_vllm import WIDE, configure
from tests.support.buckets import with_variables

pytestmark = [pytest.mark.skipif(find_spec("vllm") is None, reason="run by `make test-vllm`"), pytest.mark.timeout(900)]

# Longer than a block of the prefix cache, so that what earlier weights computed could be found there.
LONG = [index % 60 for index in range(150)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = configure(tmp_path_factory.mktemp("server"))
    with VllmServer(folder, folder / "log", "--dtype", "float32") as started:
        yield started.wait()


def at_version(version, model=None):
    """Weights that anyone can make from a version's number. Every tensor differs from one to the next."""
    model = model or build(**WIDE)
    with torch.no_grad():
        for param in model.parameters():
            param.mul_(1.25 ** (version - 1))
    return model


def _follows_training(url, via):
    model, plain, step = pair(build(**WIDE))
    rollout = sw.Rollout(model, url + "/v1/", via=via, api_key=KEY)
    for version in (1, 2, 3):
        with rollout:
            completions = assert_greedy(rollout, plain, [*own_prompts(), LONG])
            assert {each.version for each in completions} == {version}
        with rollout:
            assert rollout.version == version
        step()
    with rollout:
        options = {"max_new_tokens": 8, "n": 3, "temperature": 2.0, "top_p": 0.9, "stop_token_ids": range(8)}
        drawn = rollout.generate(PROMPTS, seeds=[1, 2, 3], **options)
        assert_from(plain, PROMPTS, drawn, n=3)
        assert all((each.tokens[-1] < 8) == (each.finish_reason == "stop") for each in drawn)
        (cut,) = rollout.generate([[1] * 254], max_new_tokens=9)
        assert (len(cut.tokens), cut.finish_reason) == (2, "length")
        with pytest.raises(sw.ShardwiseError, match="max-model-len is 256"):
            rollout.generate([[1] * 256], max_new_tokens=1)
    dist.barrier()
    rollout.close()
    return [each.tokens for each in drawn]


def test_completions_follow_training(ranks, server, tmp_path):
    first, second = ranks.run(2, _follows_training, server.url, tmp_path)
    assert first == second
    assert len({tuple(each) for each in first}) > 3
    assert not list(tmp_path.iterdir())


def test_generation_overlaps_training_and_nothing_older_is_used(server, tmp_path):
    model = build(**WIDE)
    rollout = sw.Rollout(model, server.url, via=tmp_path, api_key=KEY, max_staleness=1)
    with rollout:
        timely, late = (rollout.submit(PROMPTS, max_new_tokens=40, temperature=0) for _ in range(2))
        assert not timely.done()
    while not late.done():
        time.sleep(0.01)
    at_version(2, model)
    with rollout:
        newest = rollout.submit(PROMPTS, max_new_tokens=4, temperature=0)
    results = [timely.result(), newest.result()]
    at_version(2, model)
    rollout.sync()
    results.append(late.result())
    assert [{each.version for each in result} for result in results[:2]] == [{1}, {2}]
    for each in itertools.chain(*results):
        assert_from(
            at_version(each.version),
            [PROMPTS[each.prompt_index]],
            [Completion(each.tokens, each.logprobs, 0, "length")],
            atol=1e-3,
        )
    assert min(each.version for each in results[2]) >= 2
    rollout.close()


def test_the_key_guards_the_update_routes(server, tmp_path):
    for route in ("/pause", "/update_weights", "/init_weight_transfer_engine", "/collective_rpc"):
        assert requests.post(server.url + route, json={}, timeout=30).status_code == 401
    with pytest.raises(sw.ShardwiseError, match=r"^(?!.*wrong-key).*refuses the API key"):
        sw.Rollout(build(**WIDE), server.url, via=tmp_path, api_key="wrong-key")


def ask(server, tokens=6):
    """As any other client would. Returns the version's number, having checked that its weights drew every token."""
    options = {"max_tokens": tokens, "temperature": 0, "logprobs": 0, "detokenize": False}
    (choice,) = server.post("/inference/v1/generate", {"token_ids": LONG, "sampling_params": options}).json()["choices"]
    (span,) = choice["weight_versions"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    version = Label.parse(span["version"]).version
    assert_from(at_version(version), [LONG], [Completion(choice["token_ids"], logprobs, 0, "length")], atol=1e-3)
    return version


def serve_version_1(server, via):
    rollout = sw.Rollout(at_version(1), server.url, via=via, api_key=KEY)
    rollout.sync()
    rollout.close()


def test_weights_that_do_not_cover_the_model_are_refused_before_the_pause(server, tmp_path):
    serve_version_1(server, tmp_path)
    without_keys = at_version(2)
    del without_keys.model.layers[1].self_attn.k_proj
    for model, message in (
        (build(**WIDE | {"num_hidden_layers": 1}), r"would not replace its model\.layers\.1\."),
        (without_keys, r"would not replace its model\.layers\.1\.self_attn\.qkv_proj\.weight\."),
        (build(**WIDE | {"num_hidden_layers": 3}), "cannot take the trainer's weights"),
        (build(**WIDE | {"hidden_size": 64}), "cannot take the trainer's weights"),
        (with_lora(at_version(2), ["lm_head"]), "tie_word_embeddings"),
    ):
        rollout = sw.Rollout(model, server.url, via=tmp_path, api_key=KEY, verify=False)
        with pytest.raises(sw.ShardwiseError, match=message):
            rollout.sync()
        rollout.close()
        assert ask(server) == 1


def test_a_server_that_refuses_each_version_is_named_once(server, tmp_path, caplog):
    rollout = sw.Rollout(build(**WIDE | {"num_hidden_layers": 1}), server.url, via=tmp_path, api_key=KEY, verify=False)
    for _ in range(2):
        with pytest.raises(sw.ShardwiseError, match="would not replace"):
            rollout.sync()
    rollout.close()
    assert caplog.text.count("refused the update") == 1


def test_a_damaged_update_is_sent_again_whole(server, tmp_path, monkeypatch):
    model, publish, fired = at_version(1), Publisher.publish, []
    rollout = sw.Rollout(model, server.url, via=tmp_path, api_key=KEY)
    rollout.sync()

    def publish_and_damage(self, version, **options):
        publish(self, version, **options)
        for path in tmp_path.glob("*-2.rank0"):
            fired.append(path.write_bytes(path.read_bytes()[::-1]))

    monkeypatch.setattr(Publisher, "publish", publish_and_damage)
    at_version(2, model)
    with rollout:
        assert_greedy(rollout, model, PROMPTS)
    assert fired
    assert rollout.version == 3
    rollout.close()


def test_a_trainer_that_another_has_replaced_is_told(server, tmp_path):
    first = sw.Rollout(model := at_version(3), server.url, via=tmp_path / "first", api_key=KEY)
    first.sync()
    serve_version_1(server, tmp_path / "second")
    at_version(2, model)
    with pytest.raises(sw.ShardwiseError, match="taken by another trainer"):
        first.sync()
    first.close()
    assert ask(server) == 1


@pytest.mark.parametrize(("stop", "go", "is_reloaded"), [("/pause", "/resume", False), ("/sleep", "/wake_up", True)])
def test_a_paused_or_sleeping_server_is_not_waited_for_without_end(server, tmp_path, stop, go, is_reloaded):
    rollout = sw.Rollout(model := at_version(1), server.url, via=tmp_path, api_key=KEY)
    fleet = rollout.engine.fleet
    with rollout:
        patience, fleet.timeout, fleet.servers[0].paused_seconds = fleet.timeout, 4, None
        server.post(stop).raise_for_status()
        try:
            with pytest.raises(sw.ShardwiseError, match="paused or asleep"):
                rollout.generate(PROMPTS, max_new_tokens=1)
        finally:
            server.post(go).raise_for_status()
        fleet.timeout = patience
        assert_greedy(rollout, model, PROMPTS)
        assert (fleet.servers[0].paused_seconds is not None) == is_reloaded  # Sleep may have dropped the weights.
    rollout.close()


@contextmanager
def gateway_that_fails_completions(server):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.relay(server.get(self.path))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path.endswith("/generate"):
                failed.append(body["sampling_params"]["seed"])
                self.send_error(502)
            else:
                self.relay(server.post(self.path, body))

        def relay(self, reply):
            self.send_response(reply.status_code)
            self.send_header(SWAP_HEADER, "none")
            self.end_headers()
            self.wfile.write(reply.content)

    failed = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as gateway:
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{gateway.server_port}", failed
        finally:
            gateway.shutdown()


def test_a_completion_that_a_server_has_failed_goes_to_another(server, tmp_path, caplog):
    with gateway_that_fails_completions(server) as (url, failed):
        rollout = sw.Rollout(model := at_version(1), [server.url, url], via=tmp_path, api_key=KEY, verify=False)
        with rollout:
            while not all(each.label for each in rollout.engine.fleet.servers):
                time.sleep(0.01)
            assert_greedy(rollout, model, PROMPTS, length=60)
        rollout.close()
    assert len(failed) == len(set(failed)) > 0
    assert caplog.text.count(f"{url} answered 502") == 1


def test_a_forked_or_closed_rollout_says_so(server, tmp_path):
    rollout = sw.Rollout(model := at_version(1), server.url, via=tmp_path, api_key=KEY)
    with rollout:
        pending = rollout.submit(PROMPTS, max_new_tokens=60)
        options = {"num_workers": 1, "timeout": 30, "multiprocessing_context": "fork"}
        loader = DataLoader([0], collate_fn=lambda _: rollout.generate(PROMPTS, max_new_tokens=1), **options)
        with pytest.raises(sw.ShardwiseError, match="not in a forked one"):
            list(loader)
        assert_from(model, PROMPTS, pending.result(), atol=1e-3)
    rollout.close()
    with pytest.raises(sw.ShardwiseError, match="has been closed"):
        rollout.sync()
    assert not list(tmp_path.iterdir())


def _dies(url, via, route, delay):
    """It is killed `delay` seconds after it has begun its second version's request to `route`."""
    model = sw.shard(at_version(1))
    rollout = sw.Rollout(model, url, via=via, api_key=KEY)
    rollout.sync()
    request = Server._request

    async def request_and_die(self, called, body=None):
        if called == route:
            asyncio.get_running_loop().call_later(delay, os.kill, os.getpid(), signal.SIGKILL)
        return await request(self, called, body)

    Server._request = request_and_die
    at_version(2, model)
    rollout.sync()
    time.sleep(60)


@contextmanager
def asking_all_the_while(server):
    is_over = threading.Event()

    def keep_asking():
        return {ask(server, 30) for _ in iter(is_over.is_set, True)}

    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(keep_asking)
        try:
            yield seen
        finally:
            is_over.set()
    assert seen.result() <= {1, 2}


@pytest.mark.parametrize(
    "moments",
    [
        [("/init_weight_transfer_engine", 0.002), ("/update_weights", 0.02)],
        pytest.param(
            list(itertools.product(["/init_weight_transfer_engine", "/update_weights"], [0, 0.005, 0.05, 0.15, 0.4])),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_killed_trainer_leaves_a_whole_version_and_the_next_carries_on(ranks, server, tmp_path, moments):
    serve_version_1(server, tmp_path)
    with asking_all_the_while(server):
        for route, delay in moments:
            ranks.run(1, _dies, server.url, tmp_path, route, delay, dying=[0])
            assert len({Label.parse(path.name).run for path in tmp_path.iterdir()}) == 1
    assert ask(server) == 2  # The last swap had been asked for, and went on alone.
    assert server.get("/is_paused").json() == {"is_paused": False}
    serve_version_1(server, tmp_path)
    assert ask(server) == 1


def _survives(urls, via, signals):
    """`signals` is a folder in which rank 0 asks the test to do something to a server, and waits for that."""

    def have(action):
        if dist.get_rank() == 0:
            (signals / action).touch()
            while (signals / action).exists():
                time.sleep(0.01)
        dist.barrier()

    def only(url):
        """Make this rank use one server, to see that it has been brought up to date."""
        fleet = rollout.engine.fleet
        fleet.usable = lambda version: _only(fleet, url, version)

    model, plain, step = pair(build(**WIDE))
    rollout = sw.Rollout(model, urls, via=via, api_key=KEY, timeout=40)
    for action in ("kill", "start", "freeze", "wake"):
        step()
        with rollout:
            pending = rollout.submit(PROMPTS, max_new_tokens=60, n=4, temperature=0)
            if action in ("kill", "freeze"):
                while not rollout.engine.fleet.servers[1].load:
                    time.sleep(0.001)
            have(action)
            assert_from(plain, PROMPTS, pending.result(), n=4, atol=1e-3)
        step()
        with rollout:
            if action in ("start", "wake"):
                only(urls[1])
            assert_greedy(rollout, plain, [*PROMPTS, LONG])
            vars(rollout.engine.fleet).pop("usable", None)
    have("end")
    with pytest.raises(sw.ShardwiseError, match=r"No vLLM server has version \d+ after 40 s.*does not answer"):
        step()
        rollout.sync()


async def _only(fleet, url, version):
    while not (servers := [each for each in await Fleet.usable(fleet, version) if each.url == url]):
        await asyncio.sleep(0.05)
    return servers


@pytest.mark.slow
def test_a_server_that_dies_freezes_or_restarts_is_dropped_and_then_brought_up_to_date(ranks, tmp_path):
    folder, signals = configure(tmp_path / "model"), tmp_path / "signals"
    signals.mkdir()
    with (
        VllmServer(folder, tmp_path / "first.log", "--dtype", "float32") as first,
        VllmServer(folder, tmp_path / "second.log", "--dtype", "float32") as second,
        ThreadPoolExecutor(1) as pool,
    ):
        actions = {
            "kill": second.kill,
            "start": lambda: (second.start(), second.wait()),
            "freeze": lambda: second.signal(signal.SIGSTOP),
            "wake": lambda: second.signal(signal.SIGCONT),
            "end": lambda: (first.kill(), second.kill()),
        }
        urls = [first.wait().url, second.wait().url]
        job = pool.submit(ranks.run, 2, _survives, urls, tmp_path / "via", signals, deadline=600)
        while not job.done():
            for path in signals.iterdir():
                actions.pop(path.name)()
                path.unlink()
            time.sleep(0.005)
        job.result()
        assert not actions


@pytest.mark.slow
def test_a_swap_that_runs_out_of_memory_is_mended_by_the_next(tmp_path):
    sizes = WIDE | {"vocab_size": 300_000}  # The embedding is too large for memory that malloc has in reserve.
    model = build(**sizes)
    with VllmServer(configure(tmp_path, **sizes), tmp_path / "log", "--dtype", "float32") as server:
        rollout = sw.Rollout(model, server.wait().url, via=tmp_path / "via", api_key=KEY)
        rollout.sync()
        worker = server.worker()
        limits = worker.rlimit(resource.RLIMIT_AS)
        worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + (40 << 20), limits[1]))
        at_version(2, model.model.layers)
        with pytest.raises(sw.ShardwiseError, match=r"The swap failed.*allocate memory"):
            rollout.sync()
        assert server.post("/inference/v1/generate", {"token_ids": [1], "sampling_params": {}}).status_code == 503
        worker.rlimit(resource.RLIMIT_AS, limits)
        with rollout:
            assert_greedy(rollout, model, PROMPTS)
        rollout.close()


@pytest.mark.slow
def test_a_server_with_vllms_own_lora_takes_tied_weights(tmp_path):
    with VllmServer(configure(tmp_path), tmp_path / "log", "--dtype", "bfloat16", "--enable-lora") as server:
        rollout = sw.Rollout(model := at_version(1), server.wait().url, via=tmp_path / "via", api_key=KEY)
        for _ in range(2):
            with rollout:
                assert_from(model, PROMPTS, rollout.generate(PROMPTS, max_new_tokens=4), atol=0.2)
            at_version(2, model)
        rollout.close()


def _lora_through_a_bucket(url, via, kind, sizes):
    targets = {"gpt2": ["c_attn"], "mixtral": ["q_proj"]}.get(kind, ["q_proj", "down_proj"])
    model, plain, step = pair(with_lora(build(kind, **sizes), targets, fan_in_fan_out=kind == "gpt2").eval())
    rollout = sw.Rollout(model, url, via=via, api_key=KEY)
    for _ in range(3):
        with rollout:
            assert_greedy(rollout, plain, [*own_prompts(), LONG])
        step()
    dist.barrier()
    rollout.close()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tp"), [("llama", 2), ("gpt2", 1), ("qwen3", 1), ("mixtral", 1)])
def test_lora_through_a_bucket(ranks, bucket, tmp_path, kind, tp):
    sizes = WIDE | {"max_position_embeddings": 256} | ({"head_dim": 32} if kind == "qwen3" else {})
    options = "--dtype", "float32", "--tensor-parallel-size", str(tp)
    with VllmServer(configure(tmp_path, kind, **sizes), tmp_path / "log", *options) as server:
        arguments = server.wait().url, bucket.url("via"), kind, sizes
        ranks.run(2, with_variables, bucket.variables, _lora_through_a_bucket, *arguments)
    assert not bucket.objects()
