"""Races, failures that pass, failures that stay, and stores that ignore conditions."""

import itertools
import logging
import multiprocessing
import re
import traceback
from concurrent.futures import ThreadPoolExecutor, thread
from datetime import timedelta

import pytest
import torch

import shardwise as sw
from shardwise.checkpoint.storage import bucket_staging
from shardwise.cli import main
from shardwise.errors import ConflictError, DamagedError
from shardwise.object_store import aws, locate
from tests.checkpoint.training import Net, build, rank
from tests.object_store.support import PARTS_WIDTH, Hold, stamped, use_small_parts, version_in
from tests.support import s3_servers
from tests.support.buckets import CUT_REPLY, DROP, LOSE_REPLY, using


def _is_commit(request):
    return request.is_conditional_put and request.key in ("a/shardwise.json", "a/.metadata", "a/.shardwise-commit")


def _is_upload(request):
    return request.method == "PUT" and request.key.endswith((".safetensors", ".distcp"))


@pytest.mark.parametrize("format", ["native", "megatron"])
@pytest.mark.parametrize("held_at", [_is_upload, _is_commit])
@pytest.mark.parametrize("is_first_save", [True, False])
def test_of_two_racing_jobs_one_wins_and_the_other_is_told(bucket, format, held_at, is_first_save):
    url, slower, faster = bucket.url("a"), stamped(2), stamped(3)
    if not is_first_save:
        sw.save(url, *stamped(1), format=format)
    bucket.proxy.rule = hold = Hold(held_at)
    with ThreadPoolExecutor() as pool:
        loser = pool.submit(sw.save, url, *slower, format=format)
        hold.wait()
        sw.save(url, *faster, format=format)
        winners = bucket.objects()
        hold.release()
        with pytest.raises(ConflictError, match="Another job saved to"):
            loser.result()
    assert version_in(url) == 3 and bucket.objects() == winners


def test_a_winner_that_is_slow_to_tidy_spares_the_next_save(bucket):
    url, states = bucket.url("a"), [stamped(version) for version in (1, 2, 3)]
    sw.save(url, *states[0])
    bucket.proxy.rule = hold = Hold(lambda request: "delete" in request.target)
    with ThreadPoolExecutor() as pool:
        earlier = pool.submit(sw.save, url, *states[1])
        hold.wait()
        sw.save(url, *states[2])
        hold.release()
        earlier.result()
    assert version_in(url) == 3


@pytest.mark.parametrize("fault", [503, 429, DROP, LOSE_REPLY, CUT_REPLY])
@pytest.mark.parametrize("format", ["native", pytest.param("megatron", marks=pytest.mark.slow)])
def test_every_request_may_fail_once(bucket, monkeypatch, format, fault):
    use_small_parts(monkeypatch.setattr)
    url, failed, sizes = bucket.url("a"), {}, {"width": PARTS_WIDTH}
    sw.save(url, *stamped(1), format=format)

    def every_other_time(request):
        kind = request.method, request.target, request.headers.get("range"), request.headers.get("if-match")
        failed[kind] = not failed.get(kind)
        return fault if failed[kind] else None

    bucket.proxy.rule = every_other_time
    sw.save(url, *stamped(2, **sizes), format=format)
    assert version_in(url, **sizes) == 2 and len(failed) > 20
    bucket.proxy.rule = lambda request: None
    assert len(bucket.objects()) == (3 if format == "native" else 7) and not bucket.unfinished_uploads()


def test_a_commit_whose_reply_is_lost_is_found_though_a_reader_has_completed_it(bucket):
    url, commits, newer = bucket.url("a"), itertools.count(), stamped(2)
    sw.save(url, *stamped(1), format="megatron")
    hold = Hold(_is_commit)
    bucket.proxy.rule = lambda request: LOSE_REPLY if _is_commit(request) and next(commits) == 0 else hold(request)
    with ThreadPoolExecutor() as pool:
        saving = pool.submit(sw.save, url, *newer, format="megatron")
        hold.wait()
        assert version_in(url) == 2
        hold.release()
        saving.result()
    assert version_in(url) == 2


def test_a_reader_that_stalls_in_a_commit_cannot_copy_over_a_later_save(bucket):
    def is_copy(request):
        return "x-amz-copy-source" in request.headers

    def is_clean_up(request):
        return request.method == "POST" and b".shardwise-" in request.body

    url, reading, cleaning = bucket.url("a"), Hold(is_copy), Hold(lambda request: is_clean_up(request) and copies)
    bucket.proxy.rule = lambda request: 403 if is_copy(request) else None
    with pytest.raises(sw.CheckpointError):
        sw.save(url, *stamped(1), format="megatron")
    copies, bucket.proxy.rule = [], reading
    with ThreadPoolExecutor() as pool:
        load = pool.submit(version_in, url)
        reading.wait()
        bucket.proxy.rule = lambda request: None
        assert version_in(url) == 1

        def note_copies(request):
            copies.extend([request] * is_copy(request))
            return cleaning(request)

        bucket.proxy.rule = note_copies
        save = pool.submit(sw.save, url, *stamped(2), format="megatron")
        cleaning.wait()
        reading.release()
        assert load.result() == 2
        cleaning.release()
        save.result()
    assert version_in(url) == 2


def test_a_reader_that_helps_with_a_commit_may_be_overtaken_by_the_save(bucket):
    def is_copy(request):
        return "x-amz-copy-source" in request.headers

    saving, reading = Hold(is_copy), Hold(is_copy)

    def as_seaweedfs(request):
        """It answers 400 to a copy whose source is gone."""
        reading(request)
        return 400 if is_copy(request) else None

    bucket.proxy.rule = saving
    with ThreadPoolExecutor() as pool:
        save = pool.submit(sw.save, bucket.url("a"), *stamped(1), format="megatron")
        saving.wait()
        bucket.proxy.rule = as_seaweedfs
        load = pool.submit(version_in, bucket.url("a"))
        reading.wait()
        bucket.proxy.rule = lambda request: None
        saving.release()
        save.result()
        reading.release()
        assert load.result() == 1


def test_a_put_that_met_another_under_way_is_tried_again(bucket):
    answers = iter([409])
    bucket.proxy.rule = lambda request: next(answers, None) if _is_commit(request) else None
    sw.save(bucket.url("a"), *stamped(1))
    assert version_in(bucket.url("a")) == 1 and next(answers, None) is None


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_store_that_goes_down_at_the_commit_keeps_a_whole_checkpoint(bucket, monkeypatch, is_committed):
    monkeypatch.setenv("SHARDWISE_STORE_TIMEOUT", "0.3")
    url, down = bucket.url("a"), []
    sw.save(url, *stamped(1))

    def rule(request):
        if down and request.method != "POST":  # A deletion would still get through.
            return DROP
        if _is_commit(request):
            down.append(request)
            return LOSE_REPLY if is_committed else DROP

    bucket.proxy.rule = rule
    with pytest.raises(sw.CheckpointError, match="no whole reply"):
        sw.save(url, *stamped(2))
    bucket.proxy.rule = lambda request: None
    assert version_in(url) == 1 + is_committed


def _fail_on_rank_1(variables, url):
    use_small_parts()
    try:
        with using(variables[rank()]), pytest.raises(sw.CheckpointError) as raised:
            sw.save(url, *stamped(2, sharding={}, width=PARTS_WIDTH))
    finally:
        use_small_parts(lambda module, name, _: setattr(module, name, 16 << 20))
    return str(raised.value)


def test_one_ranks_failed_upload_is_told_to_all_and_leaves_nothing(ranks, bucket):
    sw.save(bucket.url("a"), *stamped(1))
    before, proxies = bucket.objects(), [bucket.another_proxy() for _ in range(2)]
    proxies[1].rule = lambda request: 403 if "partNumber=2" in request.target else None
    for message in ranks.run(2, _fail_on_rank_1, [proxy.variables for proxy in proxies], bucket.url("a")):
        assert "403 (AccessDenied)" in message and "(on rank 1)" in message
    assert bucket.objects() == before and not bucket.unfinished_uploads()


@pytest.mark.parametrize("format", ["native", "dcp"])
@pytest.mark.parametrize("fault", [503, 403, CUT_REPLY])
def test_a_failure_at_any_request_of_a_load_is_never_damage(bucket, monkeypatch, format, fault):
    monkeypatch.setenv("SHARDWISE_STORE_TIMEOUT", "0.3")
    sw.save(bucket.url("a"), *stamped(1), format=format)
    bucket.proxy.requests.clear()
    version_in(bucket.url("a"))
    requests = list(bucket.proxy.requests)
    for failing in requests if fault == 403 else [each for each in requests if "range" in each.headers][:1]:

        def rule(request, failing=failing):
            # After a cut, the rest of the range is asked for.
            is_same_range = fault != 403 or request.headers.get("range") == failing.headers.get("range")
            return fault if repr(request) == repr(failing) and is_same_range else None

        bucket.proxy.rule = rule
        with pytest.raises(sw.CheckpointError, match="A request for s3://") as raised:
            version_in(bucket.url("a"))
        assert not isinstance(raised.value, DamagedError)


def test_a_checkpoint_that_is_replaced_during_a_load_is_not_called_damaged(bucket):
    url, newer = bucket.url("a"), stamped(2)
    sw.save(url, *stamped(1))
    bucket.proxy.rule = hold = Hold(lambda request: "rank0" in request.key)
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(sw.load, url, *build())
        hold.wait()
        sw.save(url, *newer)
        hold.release()
        with pytest.raises(sw.CheckpointError, match="replaced or pruned") as raised:
            loading.result()
    assert not isinstance(raised.value, DamagedError)


@pytest.mark.parametrize(
    ("format", "is_pruned"),
    [("native", True), ("dcp", False), *(pytest.param("megatron", each, marks=pytest.mark.slow) for each in (0, 1))],
)
def test_nor_is_one_that_is_replaced_or_pruned_before_any_read(bucket, tmp_path, format, is_pruned):
    def put(folder):
        for key in bucket.objects():
            bucket.delete(key)
        if folder:
            bucket.upload(tmp_path / folder, "a")

    def change_before_that_read(request):
        if request.method == "GET" and "range" not in request.headers and next(reads) == turn:
            put(None if is_pruned else "2")

    for version in (1, 2):
        sw.save(tmp_path / str(version), *stamped(version), format=format)
    bucket.proxy.rule = change_before_that_read
    for turn in itertools.count():
        put("1")
        reads = itertools.count()
        try:
            assert version_in(bucket.url("a")) in (1, 2)
        except sw.CheckpointError as error:
            assert not isinstance(error, DamagedError) and re.search("Load again|There is no checkpoint", str(error))
        if next(reads) <= turn:
            break


@pytest.mark.parametrize("header", ["if-match", "if-none-match", None])
def test_a_store_that_ignores_or_lacks_conditions_is_refused(bucket, pytestconfig, monkeypatch, header):
    if header and pytestconfig.getoption("--seaweedfs"):
        pytest.skip("Taking a header out would break the signature, which SeaweedFS checks.")
    sw.save(bucket.url("a"), *stamped(1))
    before = bucket.objects()
    if header:
        bucket.proxy.rule = lambda request: request.headers.pop(header, None) and None
    else:
        bucket.proxy.rule = lambda request: 501 if request.is_conditional_put else None
    for write in (sw.save, sw.export, lambda url, model: sw.Checkpoints(url).save(1, model)):
        with pytest.raises(sw.CheckpointError, match="does not honour conditional puts"):
            write(bucket.url("a"), Net())
    assert bucket.objects() == before


def _everything_said(call, caplog):
    with pytest.raises(sw.ShardwiseError) as raised:
        call()
    chain = itertools.takewhile(
        bool, itertools.accumulate(range(9), lambda e, _: e and e.__context__, initial=raised.value)
    )
    return "".join(traceback.format_exception(raised.value)) + repr(list(chain)) + caplog.text


@pytest.mark.parametrize("fault", [403, 400, 503, DROP])
def test_no_message_or_file_has_a_credential_or_the_endpoint(bucket, monkeypatch, caplog, fault):
    monkeypatch.setenv("SHARDWISE_STORE_TIMEOUT", "0.3")
    caplog.set_level(logging.INFO)
    with sw.Checkpoints(bucket.url("run")) as checkpoints:
        checkpoints.save(1, Net())
    said = "".join(bucket.get(key).decode(errors="replace") for key in bucket.objects())
    bucket.proxy.rule = lambda request: fault
    said += _everything_said(lambda: sw.save(bucket.url("a"), Net()), caplog)
    said += _everything_said(lambda: sw.shard(Net(), weights=bucket.url("a")), caplog)
    assert "A request for s3://" in said
    assert not [
        secret for secret in (s3_servers.KEY, s3_servers.SECRET, f":{bucket.proxy.server_port}") if secret in said
    ]


@pytest.mark.parametrize(
    "form", ["s3://me:{}@b/a", "s3://b/a?X-Amz-Signature={}", "https://me:{}@host/b", "az://c/a?sig={}"]
)
def test_a_url_with_credentials_is_refused_and_not_quoted(caplog, capsys, form):
    url = form.format(s3_servers.SECRET)
    said = "".join(_everything_said(lambda: call(url, Net()), caplog) for call in (sw.save, sw.load, sw.export))  # noqa: B023
    assert main(["checkpoint", "inspect", url]) == 1
    assert s3_servers.SECRET not in said + capsys.readouterr().err


def test_what_is_wrong_with_the_setup_is_named(bucket, monkeypatch, tmp_path):
    with pytest.raises(sw.CheckpointError, match="there is no bucket s3://absent"):
        sw.load("s3://absent/a", Net())
    with pytest.raises(sw.CheckpointError, match="nothing has that prefix"):
        sw.load(bucket.url("a"), Net())
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(sw.CheckpointError, match="no usable credentials"):
        sw.save(bucket.url("a"), Net())

    profile = f"[lab]\naws_access_key_id={s3_servers.KEY}\naws_secret_access_key={s3_servers.SECRET}\n"
    (tmp_path / "credentials").write_text(profile)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    sw.save(bucket.url("a"), *stamped(1))
    assert version_in(bucket.url("a")) == 1


def test_an_upload_copies_what_it_is_given_and_takes_it_in_any_order(bucket, monkeypatch):
    use_small_parts(monkeypatch.setattr)
    buffer, order = torch.empty(2 << 20, dtype=torch.uint8), [0, 1, 3, 2, 4, 5, 8, 7, 6]
    with locate(bucket.url("a")).upload(0) as upload:
        for index in order:
            upload.seek(index * len(buffer))
            upload.write(buffer.fill_(index).numpy())
    assert bucket.get("a") == b"".join(bytes([index]) * len(buffer) for index in sorted(order))


@pytest.mark.parametrize("fault", [503, DROP])
def test_words_in_a_name_are_not_taken_for_the_stores_answer(bucket, fault):
    faults = iter([fault] * 4)
    bucket.proxy.rule = lambda request: next(faults, None)
    locate(bucket.url("certificates/redirects")).write_bytes(b"x")
    assert bucket.get("certificates/redirects") == b"x"


@pytest.mark.parametrize("code", ["AccessDenied", "InternalError"])
def test_a_deletion_that_is_denied_is_said_once_and_not_waited_for(bucket, caplog, code):
    asked = []

    def refuse(request):
        if request.target.endswith("?delete") and (code == "AccessDenied" or not asked):
            asked.append(keys := re.findall("<Key>.*?</Key>", request.body.decode()))
            errors = "".join(f"<Error>{key}<Code>{code}</Code><Message>No</Message></Error>" for key in keys)
            return f"<DeleteResult>{errors}</DeleteResult>".encode()

    bucket.proxy.rule = refuse
    for version in (1, 2):
        sw.save(bucket.url("a"), *stamped(version))
    assert version_in(bucket.url("a")) == 2
    if code == "AccessDenied":
        assert len(asked) == 2 and caplog.text.count("cannot be deleted") == caplog.text.count(code) == 1
    else:
        assert len(bucket.objects()) == 3 and not caplog.text


def test_credentials_that_cannot_be_renewed_are_waited_for_and_named(bucket, monkeypatch):
    def fail():
        raise RuntimeError(s3_servers.SECRET)

    monkeypatch.setenv("SHARDWISE_STORE_TIMEOUT", "0.1")
    monkeypatch.setattr(aws, "_GOOD_FOR", timedelta(0))
    monkeypatch.setattr(locate(bucket.url()).client.aws._credentials, "get_frozen_credentials", fail)
    with pytest.raises(OSError, match="credentials could not be renewed") as raised:
        locate(bucket.url("a")).read_bytes()
    assert raised.value.is_passing and s3_servers.SECRET not in str(raised.value)


@pytest.mark.parametrize(
    "name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_ENDPOINT_URL_S3"]
)
def test_a_setting_with_a_stray_character_is_named(bucket, monkeypatch, caplog, name):
    value = bucket.variables.get(name, s3_servers.SECRET)
    monkeypatch.setenv(name, value + (" " if "URL" in name else "\n"))
    said = _everything_said(lambda: sw.save(bucket.url("a"), Net()), caplog)
    assert f"{name.removesuffix('_S3')}, or the setting" in said and value not in said


def test_a_panic_of_obstore_is_an_ordinary_error(bucket, monkeypatch):
    monkeypatch.setattr(aws.Account, "_refuse_stray_characters", lambda *_: None)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token\n")
    with pytest.raises(sw.CheckpointError, match="PanicException"):
        sw.save(bucket.url("a"), Net())


def test_a_fork_of_a_process_that_has_used_a_bucket_is_refused_and_does_not_hang(bucket):
    def read():
        with pytest.raises(OSError, match='"spawn"'):
            path.read_bytes()

    (path := locate(bucket.url("a"))).write_bytes(b"x")
    (child := multiprocessing.get_context("fork").Process(target=read, daemon=True)).start()
    child.join(30)
    assert child.exitcode == 0


def test_a_save_with_a_large_plain_file_ends_after_the_main_thread(bucket, monkeypatch):
    monkeypatch.setattr(bucket_staging, "_LARGE_COPY_BYTES", 0)
    with monkeypatch.context() as at_exit:
        at_exit.setattr(thread, "_shutdown", True)
        sw.save(bucket.url("a"), *stamped(1), format="megatron")
    assert "a/.metadata" in bucket.objects()
    assert version_in(bucket.url("a")) == 1
