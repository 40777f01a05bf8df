"""What obstore lacks for S3, from botocore: AWS's search for credentials, unfinished uploads, and odd keys."""

import errno
import logging
import os
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from shardwise.errors import CheckpointError

# botocore renews temporary credentials at least this long before they expire.
_GOOD_FOR = timedelta(minutes=10)
_UNREADABLE = re.compile(r"(^|/)\.{0,2}/|(^|/)\.\.?$|[\x00-\x1f\x7f]")
_logger = logging.getLogger("shardwise")


class UnfinishedUpload(NamedTuple):
    key: str
    upload_id: str


class Account:
    """The variables, profile or role that the `aws` command would use."""

    def __init__(self, bucket: str) -> None:
        import botocore.session
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        self._bucket, self._errors, self._has_warned = bucket, (BotoCoreError, ClientError), False
        self._is_anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true")
        signing: dict[str, Any] = {"signature_version": botocore.UNSIGNED} if self._is_anonymous else {}
        config, problem = Config(retries={"mode": "standard"}, connect_timeout=10, **signing), "none were found"
        try:
            session = botocore.session.get_session()
            self._credentials: Any = None if self._is_anonymous else session.get_credentials()
            self._client = session.create_client("s3", os.environ.get("AWS_REGION") or None, config=config)
            keys = self._credentials and self._credentials.get_frozen_credentials()
            if self._is_anonymous or keys:
                self._refuse_stray_characters(keys or ())
                return
        except (*self._errors, ValueError) as error:
            problem = type(error).__name__  # Its text may hold the endpoint.
        raise CheckpointError(
            f"There are no usable credentials or settings for s3://{bucket} ({problem}). Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or for a public bucket AWS_SKIP_SIGNATURE=true. AWS_ENDPOINT_URL, "
            "if it is set, begins with https:// or http://."
        )

    def store_options(self) -> dict[str, Any]:
        """For obstore, so that both libraries talk to the same server as the same user."""
        about = self._client.meta
        config = {"region": "us-east-1" if about.region_name == "aws-global" else about.region_name}
        if not about.endpoint_url.endswith(".amazonaws.com") or ".vpce." in about.endpoint_url:
            config["endpoint"] = about.endpoint_url.rstrip("/")
        if self._is_anonymous:
            return {"config": config | {"skip_signature": True}}
        return {"config": config, "credential_provider": self._current_credentials}

    def readable_children(self, prefix: str) -> dict[str, Any]:
        """As obstore's `list_with_delimiter`, less the keys that it cannot name, any one of which makes it fail."""
        try:
            paginator = self._client.get_paginator("list_objects_v2")
            pages = list(paginator.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"))
        except self._errors as error:
            reason = type(error).__name__
        else:
            folders = [each["Prefix"] for page in pages for each in page.get("CommonPrefixes", ())]
            files = [each for page in pages for each in page.get("Contents", ()) if not _UNREADABLE.search(each["Key"])]
            fields = {"path": "Key", "size": "Size", "last_modified": "LastModified", "e_tag": "ETag", "version": None}
            return {
                "common_prefixes": [key.removesuffix("/") for key in folders if not _UNREADABLE.search(key)],
                "objects": [
                    {ours: each.get(theirs) for ours, theirs in fields.items()}
                    for each in files
                    if each["Key"] != prefix
                ],
            }
        # The client tries again after such an error. That is right, as obstore has just been allowed the same request.
        raise OSError(errno.EIO, reason)

    def unfinished_uploads(self, prefix: str) -> list[UnfinishedUpload]:
        """A killed upload's parts are in no listing, and are paid for until it is aborted."""
        try:
            pages = self._client.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket, Prefix=prefix)
            found = [each for page in pages for each in page.get("Uploads", ())]
        except self._errors as error:
            self._warn(error)
            return []
        return [UnfinishedUpload(each["Key"], each["UploadId"]) for each in found if each["Key"].startswith(prefix)]

    def abort(self, uploads: Iterable[UnfinishedUpload]) -> None:
        for key, upload_id in uploads:
            try:
                self._client.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload_id)
            except self._client.exceptions.NoSuchUpload:
                pass
            except self._errors as error:
                self._warn(error)

    def _refuse_stray_characters(self, keys: Iterable[str | None]) -> None:
        """A secret that was made with `echo` ends in a line break. obstore panics at one, as no header can hold it."""
        names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
        settings = dict(zip(names, keys, strict=False))
        settings |= {"AWS_REGION": self._client.meta.region_name, "AWS_ENDPOINT_URL": self._client.meta.endpoint_url}
        for name, value in settings.items():
            if value and (value != value.strip() or not value.isprintable()):
                raise CheckpointError(
                    f"{name}, or the setting that stands for it, has a line break or a space at one end. Remove that."
                )

    def _current_credentials(self) -> dict[str, Any]:
        key, secret, token, *_ = self._credentials.get_frozen_credentials()
        expiry = datetime.now(UTC) + _GOOD_FOR
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}

    def _warn(self, error: Exception) -> None:
        """Leftovers are no reason to fail a save."""
        if not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "Unfinished uploads in s3://%s could not be cleaned up (%s). If this goes on, allow "
                "s3:ListBucketMultipartUploads and s3:AbortMultipartUpload, or give the bucket a lifecycle rule.",
                self._bucket,
                (getattr(error, "response", None) or {}).get("Error", {}).get("Code") or type(error).__name__,
            )
