"""Turns s3:// URLs into HTTP(S) links, so that every mirror is read under the same limits."""

import os
import re
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from dipaco.run.mirror_urls import without_secrets
from dipaco.storage.mirror_errors import MirrorFailed

LINK_SECONDS = 3600


def custom_endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def is_region(word: str) -> bool:
    return re.fullmatch(r"[a-z]{2}(-[a-z]{1,20}){1,2}-[0-9]{1,2}", word) is not None


def anonymous_link(url: str, region: str | None) -> str:
    """Return an object's public link at Amazon, which uses nothing of this machine's settings."""
    bucket, key = _split(url)
    host = f"s3.{region}.amazonaws.com" if region else "s3.amazonaws.com"
    host += ".cn" if region and region.startswith("cn-") else ""
    # Amazon's certificate doesn't cover a bucket with a dot in its name.
    return f"https://{host}/{bucket}/{quote(key)}" if "." in bucket else f"https://{bucket}.{host}/{quote(key)}"


class OwnAccount:
    """Signs links with the endpoint and credentials that AWS's own tools would use here. Finding them may block."""

    def __init__(self) -> None:
        self._client = lru_cache(maxsize=8)(_new_client)

    def link(self, url: str, region: str | None) -> str:
        from botocore.exceptions import BotoCoreError, ClientError

        bucket, key = _split(url)
        try:
            client = self._client(region)
            return str(client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key}, LINK_SECONDS))
        except (BotoCoreError, ClientError, ValueError, OSError) as error:
            raise MirrorFailed("this machine's AWS settings can't be used", without_secrets(str(error))) from None


def _new_client(region: str | None) -> Any:
    import botocore.config  # here, as it is slow and most nodes never need it
    import botocore.session

    session = botocore.session.Session()
    config = botocore.config.Config(signature_version="s3v4" if session.get_credentials() else botocore.UNSIGNED)
    client = session.create_client("s3", region_name=region, config=config)
    client.meta.events.register_first("before-endpoint-resolution.s3", _keep_the_region)
    return client


def _keep_the_region(context: dict[str, Any], **_: object) -> None:
    """Keep botocore from linking to Amazon's global host, which lacks regions that opened after March 2019.

    Its setting for that, virtual addressing, would also put the bucket's name before the host of a user's own endpoint.
    """
    context["use_global_endpoint"] = False


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key
