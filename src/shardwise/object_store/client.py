"""The connection to one bucket: which failures are tried again, and what is said of the others.

obstore's messages quote the endpoint and the server's reply, which may hold a key or a signed URL. So only the status
and the error's code are taken from them, and they are never chained to ours.
"""

import errno
import logging
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple, TypeVar

from shardwise.errors import CheckpointError, require_extra

T = TypeVar("T")

# The statuses and codes that the docs of S3, GCS and Azure say to try again. So is a request that gets no reply.
_PASSING_STATUSES = {None, 408, 429, 500, 502, 503, 504}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted"}
# A request to delete is answered with 200, and a code for each object that stays. These are their statuses.
_DELETION_STATUSES = {"AccessDenied": 403, "InternalError": 500, "ServiceUnavailable": 503, "SlowDown": 503}
_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "SHARDWISE_STORE_")
_is_impatient = ContextVar("is_impatient", default=False)
_runtime_pid: int | None = None
_logger = logging.getLogger("shardwise")


class StoreError(OSError):
    """A request that failed. It says nothing about the bytes in the store."""

    status: int | None = None
    is_passing = False

    def __str__(self) -> str:
        return str(self.strerror)


class Version(NamedTuple):
    """One state of an object. S3 and Azure tell states apart by their ETag, and GCS by their generation."""

    e_tag: str | None
    version: str | None

    @classmethod
    def of(cls, reply: Any) -> "Version":
        return cls(reply["e_tag"], reply["version"])


class Stat(NamedTuple):
    st_size: int
    st_mtime: float
    """By the store's clock."""
    version: Version

    @classmethod
    def of(cls, reply: Any) -> "Stat":
        return cls(reply["size"], reply["last_modified"].timestamp(), Version.of(reply))


class Client:
    """Get one from `client_for`."""

    def __init__(self, root: str) -> None:
        require_extra("cloud", "obstore", "botocore")
        from shardwise.object_store.aws import Account

        self.root, self.timeout = root, _store_timeout()
        self._warnings = set[str]()
        self.aws = Account(root.partition("://")[2]) if root.startswith("s3") else None
        self.store = self._connect(retries=2)
        self.patient_store = self._connect(retries=1000)
        """For the parts of an upload, which only obstore can send again."""

    def request(self, what: object, send: Callable[[Any], T]) -> T:
        """`send(store)`, again and again while it fails in a way that passes. `what` names the object in errors."""
        deadline = time.monotonic() + (0 if _is_impatient.get() else self.timeout)
        for attempt in count():
            try:
                return self.once(what, lambda: send(self.store))
            except StoreError as error:
                # The first request may have used up the time by itself, on a connection that had gone dead.
                if not error.is_passing or (attempt and time.monotonic() > deadline):
                    raise
                if attempt == 3:
                    _logger.warning("%s Trying again for up to %g s.", error, self.timeout)
            time.sleep(random.SystemRandom().uniform(0, min(0.05 * 2**attempt, self.timeout / 20)))
        raise AssertionError

    def once(self, what: object, send: Callable[[], T]) -> T:
        """`send()`, with obstore's errors turned into ours."""
        from obstore.exceptions import BaseError

        _require_own_runtime(what)
        try:
            return send()
        except StoreError:
            raise
        except (BaseError, OSError) as error:
            failure = _reported(error, what, self.root)
        except BaseException as error:
            # Rust's panics are no `Exception`, so the other ranks would not be told of one.
            if type(error).__name__ != "PanicException":
                raise
            failure = _reported(error, what, self.root)
        raise failure

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            _logger.warning("%s", message)

    def _connect(self, *, retries: int) -> Any:
        from obstore.exceptions import BaseError
        from obstore.store import from_url

        patience = timedelta(seconds=self.timeout)
        shortest = min(timedelta(milliseconds=20), patience / 40)
        backoff = {"init_backoff": shortest, "max_backoff": patience / 20, "base": 2}
        options: dict[str, Any] = {
            # Plain HTTP is used only for an endpoint that the user has spelt so.
            "client_options": {"allow_http": True, "timeout": timedelta(hours=1), "read_timeout": patience},
            "retry_config": {"max_retries": retries, "retry_timeout": patience, "backoff": backoff},
        }
        with suppress(BaseError, ValueError):
            return from_url(self.root, **options, **(self.aws.store_options() if self.aws else {}))
        raise CheckpointError(
            f"The settings for {self.root} are incomplete or malformed. Check {_settings(self.root)}."
        )


@contextmanager
def impatiently() -> Iterator[None]:
    """For requests that may as well fail, such as those that clean up: they do not wait for an outage to end."""
    token = _is_impatient.set(True)
    try:
        yield
    finally:
        _is_impatient.reset(token)


def client_for(root: str) -> Client:
    """A forked process gets a client of its own, and so does one whose variables have changed."""
    variables = tuple(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    return _client_for(root, os.getpid(), variables)


@lru_cache(maxsize=32)
def _client_for(root: str, pid: int, variables: object) -> Client:
    return Client(root)


def _require_own_runtime(what: object) -> None:
    """obstore's first request starts threads, which a fork lacks. A request there would wait for them for ever."""
    global _runtime_pid
    _runtime_pid = _runtime_pid or os.getpid()
    if _runtime_pid != os.getpid():
        raise StoreError(
            errno.ENOTSUP,
            f"This process cannot reach {what}, as it is a fork of one that had already used a bucket. Start it with "
            'the "spawn" method, or fork before the first URL is used.',
        )


def _store_timeout() -> float:
    given = os.environ.get("SHARDWISE_STORE_TIMEOUT") or "120"
    with suppress(ValueError):
        if 0.01 <= float(given) <= 86400:
            return float(given)
    raise CheckpointError(f"SHARDWISE_STORE_TIMEOUT is {given!r}. Set it to a number of seconds, up to a day's.")


def _settings(root: str) -> str:
    return {
        "s": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, AWS_REGION and AWS_ENDPOINT_URL",
        "g": "GOOGLE_APPLICATION_CREDENTIALS",
        "a": "AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or the other credentials",
    }[root[0]]


def _reported(error: BaseException, what: object, root: str) -> OSError:
    # The words that are looked for may also be in the name of the object, the bucket or the server.
    text, kind = re.sub(r"https?://\S+", "", str(error)), type(error).__name__
    found_status, found_code = re.search(r"status code: (\d{3})", text), re.search(r"<Code>(\w{1,60})</Code>", text)
    status, code = int(found_status[1]) if found_status else None, found_code[1] if found_code else None
    if undeleted := re.search(r"DeleteObjects request failed .*\(code: (\w{1,60})\)", text, re.DOTALL):
        status, code = _DELETION_STATUSES.get(undeleted[1], 400), undeleted[1]
    number, is_passing = errno.EIO, False
    answer = f"the store answered {status}" + f" ({code})" * bool(code)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        reason = f"there is no bucket {root}. Make it first, or check its name and {_settings(root)}"
    elif isinstance(error, FileNotFoundError) or code == "NoSuchKey":
        return FileNotFoundError(errno.ENOENT, "No such object", str(what))
    elif status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        number, reason = errno.EACCES, f"{answer}. Check the bucket's permissions, and {_settings(root)}"
    elif code not in _PASSING_CODES and kind in ("AlreadyExistsError", "PreconditionError"):
        number, reason = errno.EEXIST, "another program has changed it. Try again"
    elif kind == "InvalidPathError":
        key = re.search(r'path: (".*"),', str(error))
        number = errno.EILSEQ
        reason = f"the key {key[1] if key else 'of an object'} has '//', '.' or '..' as a folder, or a control "
        reason += "character, and cannot be read. Rename or delete it"
    elif "External AWS credential provider" in text:
        is_passing, reason = True, "the credentials could not be renewed. Log in again, or check the profile or role"
    elif status == 301 or (status is None and "redirect" in text.lower()) or code == "AuthorizationHeaderMalformed":
        reason = "the bucket is in another region. Set AWS_REGION to the bucket's"
    elif status is None and "certificate" in text.lower():
        reason = "the store's TLS certificate is not trusted. Set SSL_CERT_FILE to its authority's certificate"
    elif status is None and kind not in ("GenericError", "OSError"):
        reason = f"the store cannot do that ({kind}). Check {_settings(root)}"
    elif status is None:
        is_passing, reason = True, f"no whole reply came from the store. Check the network, and {_settings(root)}"
    else:
        is_passing = status in _PASSING_STATUSES or code in _PASSING_CODES
        reason = f"{answer}. " + ("Try again later" if is_passing else f"Check {_settings(root)}")
    failure = StoreError(number, f"A request for {what} failed: {reason}.")
    failure.status, failure.is_passing = status, is_passing
    return failure
