"""`ObjectPath`, and `locate`, which tells a URL from a path on this host."""

import errno
import io
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeAlias, cast

from shardwise.errors import CheckpointError, ConflictError
from shardwise.object_store.aws import UnfinishedUpload
from shardwise.object_store.client import Client, Stat, StoreError, Version, client_for
from shardwise.object_store.streams import Download, Upload

_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "abfs", "abfss": "abfss"}
# pathlib makes "s3:/bucket" of "s3://bucket", so one slash is enough.
_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+):/(?P<rest>.*)", re.DOTALL)
_LARGEST_COPY = 5 << 30
_SMALL_READ_BYTES = 256 << 10


@dataclass(frozen=True, order=True)
class ObjectPath:
    """An object or a prefix in a bucket, with those calls of `pathlib.Path` that make sense there.

    It has no `__fspath__`, so code that would take it for a local path raises `TypeError`. Nothing is cached: each call
    is a request, which is tried again if its failure passes, and otherwise raises an `OSError`.
    """

    root: str
    """Such as `s3://bucket`."""
    key: str
    _pinned: Stat | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.root}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "ObjectPath":
        parts = [part for part in f"{self.key}/{name}".split("/") if part not in ("", ".")]
        if ".." in parts or re.search(r"[\x00-\x1f\x7f]", name):
            raise CheckpointError(f"{name!r} cannot name an object, as it has '..' or a control character in it.")
        return ObjectPath(self.root, "/".join(parts))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "ObjectPath":
        return ObjectPath(self.root, self.key.rpartition("/")[0])

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    def with_name(self, name: str) -> "ObjectPath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "ObjectPath":
        return self.with_name(self.stem + suffix)

    def resolve(self) -> "ObjectPath":
        return self

    def is_relative_to(self, folder: "ObjectPath") -> bool:
        return self.root == folder.root and f"{self.key}/".startswith(folder._prefix)

    def relative_to(self, folder: "ObjectPath") -> str:
        return self.key.removeprefix(folder._prefix)

    # Looking

    def stat(self) -> Stat:
        if not self.key:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return self._pinned or Stat.of(self.client.request(self, lambda store: store.head(self.key)))

    def pinned(self, listed: Stat | None = None) -> "ObjectPath":
        """This object as it is now, or was `listed`. Once it has been replaced, a read fails and mixes nothing."""
        return replace(self, _pinned=listed or self.stat())

    def version(self) -> Version | None:
        """None if there is no such object."""
        with suppress(FileNotFoundError):
            return self.stat().version
        return None

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):  # Some stores answer for a prefix too, as for an empty object.
            return bool(self.stat().st_size) or not self.is_dir()
        return False

    def is_dir(self) -> bool:
        """Whether any object has this prefix."""
        try:
            first: Any = self.client.request(
                self, lambda store: next(iter(store.list(self.key or None, chunk_size=2)), [])
            )
        except StoreError as error:
            if error.errno == errno.EILSEQ:
                return True
            raise
        return any(self._is_below(each["path"]) for each in first)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def children(self) -> tuple[dict[str, Stat], list[str]]:
        """The objects in this folder by name, and the names of its subfolders."""
        client = self.client
        try:
            found = client.request(self, lambda store: store.list_with_delimiter(self.key or None))
        except StoreError as error:
            # Such a key is another program's, as when it joined "run/" and "/logs", and must not stop a save or load.
            if error.errno != errno.EILSEQ or (aws := client.aws) is None:
                raise
            client.warn_once("key", f"{error} Until then it is passed over.")
            found = client.request(self, lambda _: aws.readable_children(self._prefix))
        subfolders = filter(self._is_below, found["common_prefixes"])
        return self._by_name(found["objects"]), [key.removeprefix(self._prefix) for key in subfolders]

    def files(self, *, recursive: bool = False) -> dict[str, Stat]:
        """The objects in this folder, by relative name."""
        if not recursive:
            return self.children()[0]
        return self._by_name(self.client.request(self, lambda store: store.list(self.key or None).collect()))

    def iterdir(self) -> Iterator["ObjectPath"]:
        files, subfolders = self.children()
        return (self / name for name in sorted({*files, *subfolders}))

    def glob(self, pattern: str) -> Iterator["ObjectPath"]:
        """Without `**`."""
        first, has_slash, rest = pattern.partition("/")
        for path in self.iterdir():
            if fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path] if not has_slash or path.is_dir() else []

    # Reading

    def read_versioned(self) -> tuple[bytes, Stat]:
        data, stat = self._get({})
        return bytes(data), stat

    def read_bytes(self) -> bytes:
        return self.read_versioned()[0]

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def read_range(self, start: int, stop: int) -> memoryview:
        """It is shorter than asked for if the object ends before `stop`."""
        return self._get({"range": (start, stop)})[0] if start < stop else memoryview(b"")

    def open(self, mode: Literal["rb"], buffering: int = _SMALL_READ_BYTES) -> io.BufferedReader:
        """A seekable file. A smaller read fetches `buffering` bytes."""
        assert mode == "rb"
        path = self.pinned()
        raw = Download(str(path), path.stat().st_size, path.read_range)
        return cast(io.BufferedReader, io.BufferedReader(raw, buffering) if buffering else raw)

    # Writing

    def write_bytes(self, data: bytes) -> None:
        """A reader finds the old object or the new one."""
        with self.upload(len(data)) as upload:
            upload.write(data)

    def upload(self, size: int) -> Upload:
        """`size` is about how many bytes will be written, or more."""
        return Upload(self.client, str(self), self.key, size)

    def put_if(self, data: bytes, expected: Version | None) -> Version:
        """Write `data` only if the object is still as `expected`, where None is absent. Else raise `ConflictError`.

        `data` must differ from what any other writer would put: that is how a put whose reply was lost is found again.
        """
        mode = "create" if expected is None else {name: value for name, value in expected._asdict().items() if value}

        def put(store: Any) -> Version:
            try:
                return Version.of(self.client.once(self, lambda: store.put(self.key, data, mode=mode)))
            except StoreError as error:
                if error.errno != errno.EEXIST:
                    raise
                refusal = error
            found, stat = None, None
            with suppress(FileNotFoundError):
                if (stat := self.stat()).st_size == len(data):
                    found, stat = self.read_versioned()
            if stat and found == data:
                return stat.version
            if (stat and stat.version.e_tag) != (expected and expected.e_tag):
                raise ConflictError(f"Another job has changed {self}.")
            refusal.is_passing = True  # It met another put that was under way, and that one failed too.
            raise refusal

        return self.client.request(self, put)

    def copy_to(self, target: "ObjectPath") -> None:
        """Within the store if it can, and otherwise through this process."""
        size = self.stat().st_size
        if target.root == self.root and size <= _LARGEST_COPY:
            try:
                self.client.request(self, lambda store: store.copy(self.key, target.key))
            except StoreError as error:
                if error.status == 400:  # SeaweedFS says so of a source that has gone meanwhile.
                    self.stat()
                raise
            return
        with self.open("rb") as source, target.upload(size) as upload:
            shutil.copyfileobj(source, upload, 64 << 20)

    def unlink(self, missing_ok: Literal[True]) -> None:
        """Stores do not all say whether the object was there."""
        self.parent.delete([self.name])

    def delete(self, names: Iterable[str]) -> None:
        """Delete these objects of this folder, in no particular order. Those that are absent are no error."""

        def delete(keys: list[str]) -> None:
            try:
                self.client.request(self, lambda store: store.delete(keys))
            except FileNotFoundError:  # GCS and Azure stop at an object that is gone.
                for key in keys if len(keys) > 1 else ():
                    delete([key])
            except StoreError as error:
                if not error.is_passing:  # A save that is committed goes on, so nothing else would say it.
                    self.client.warn_once("delete", f"Old files in {self.root} cannot be deleted, and pile up. {error}")
                raise

        if keys := [(self / name).key for name in names]:
            delete(keys)

    def unfinished_uploads(self) -> dict[UnfinishedUpload, str]:
        """Those below this folder, each with its relative name. Only S3's can be listed."""
        found = self.client.aws.unfinished_uploads(self._prefix) if self.client.aws else []
        return {upload: upload.key.removeprefix(self._prefix) for upload in found}

    def abort(self, uploads: Iterable[UnfinishedUpload]) -> None:
        if self.client.aws:
            self.client.aws.abort(uploads)

    @property
    def client(self) -> Client:
        return client_for(self.root)

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def _is_below(self, key: str) -> bool:
        """A folder that was made in a web console is an empty object, which is listed within itself."""
        return key.startswith(self._prefix) and key != self.key

    def _by_name(self, objects: Any) -> dict[str, Stat]:
        below = (each for each in objects if self._is_below(each["path"]))
        return {each["path"].removeprefix(self._prefix): Stat.of(each) for each in below}

    def _get(self, options: dict[str, Any]) -> tuple[memoryview, Stat]:
        def get(store: Any) -> tuple[memoryview, Stat]:
            reply = store.get(self.key, options=options)
            stat = Stat.of(reply.meta)
            if self._pinned and stat.version.e_tag != self._pinned.version.e_tag:
                raise StoreError(errno.ESTALE, f"{self} was replaced while it was being read. Try again.")
            return memoryview(reply.bytes()), stat

        return self.client.request(self, get)


AnyPath: TypeAlias = Path | ObjectPath
PathLike: TypeAlias = str | os.PathLike[str] | ObjectPath
"""What users may give: a path, or a URL."""


@contextmanager
def uploading(path: ObjectPath, size: int) -> Iterator[Upload]:
    """`path.upload`, for a large file that is no part of a save, whose commit would clean up after earlier tries."""
    earlier = [upload for upload, name in path.parent.unfinished_uploads().items() if name == path.name]
    with path.upload(size) as upload:
        yield upload
    path.abort(earlier)


def is_url(given: PathLike) -> bool:
    """Whether it names something that is not on this host, even by a scheme that `locate` refuses."""
    if isinstance(given, ObjectPath):
        return True
    url = _URL.match(_text_of(given))
    return url is not None and url["scheme"].lower() != "file"


def locate(given: PathLike) -> AnyPath:
    """An `ObjectPath` for a URL, and otherwise an absolute path. No URL ever becomes a folder named after its scheme.

    The errors do not quote a URL, as it may hold a password or a signature.
    """
    if isinstance(given, ObjectPath):
        return given
    text = _text_of(given)
    if (url := _URL.match(text)) is None:
        return _local(text)
    scheme = url["scheme"].lower()
    if scheme == "file":
        return Path("/", url["rest"].lstrip("/"))
    if scheme not in _SCHEMES:
        raise CheckpointError(
            f"Shardwise does not know {scheme}:// URLs. Give a path, or a URL that begins with s3://, gs:// or az://. "
            "For another store that speaks S3, use s3:// and set AWS_ENDPOINT_URL."
        )
    bucket, _, key = url["rest"].removeprefix("/").partition("/")
    account = r"(@[a-z0-9]+\.[\w.]+)?" if scheme.startswith("a") else ""
    if not re.fullmatch(rf"[A-Za-z0-9$][\w.-]*{account}", bucket, re.ASCII) or "?" in key:
        raise CheckpointError(
            f"A URL is {scheme}://BUCKET/PATH, with no credentials, port or query. Those come from environment "
            "variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL. Neither a name nor a pattern may have a `?`."
        )
    return ObjectPath(f"{_SCHEMES[scheme]}://{bucket}", "") / key


def _text_of(given: str | os.PathLike[str]) -> str:
    """The paths of libraries such as cloudpathlib and universal-pathlib give their URL only as a string."""
    return str(given) if _URL.match(str(given).lstrip()) else os.fspath(given)


def _local(text: str) -> Path:
    path = Path(text).expanduser().absolute()
    for folder in (path, *path.parents):
        scheme = re.search(r"([A-Za-z0-9]+):$", folder.name)
        if not (scheme and (scheme[1].lower() in _SCHEMES or f"{folder.name}//" in text)) or folder.exists():
            continue
        if before := folder.name[: scheme.start()]:
            raise CheckpointError(
                f"There is {before!r} before a {scheme[0]}// URL, which would make it a folder on this host. Pass the "
                "URL alone, without quotes, spaces or a chain of protocols."
            )
        raise CheckpointError(
            f"A {folder.name}// URL has been joined to the folder {folder.parent}, as os.path.abspath does. "
            "Pass the URL as it is."
        )
    return path
