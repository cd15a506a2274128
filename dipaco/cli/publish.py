"""`publish`, and the consent and advice that go with naming a mirror."""

import shlex
import time
from argparse import Namespace

from dipaco.cli.prepare import open_prepared
from dipaco.cli.terminal import command_line, showing_progress
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.keys import find_organiser_key
from dipaco.run.mirror_urls import is_plainly_private, read_mirror_urls
from dipaco.storage.s3_links import custom_endpoint
from dipaco.workflows.publish import Target, name_mirrors, publish, require_room_for_mirrors
from dipaco.workflows.publish_hub import HubTarget


def publish_command(arguments: Namespace) -> None:
    url, target = _public_url(arguments), _target(arguments.url)
    folder = open_prepared(arguments.dir, "publish")
    require_consent(folder, arguments.expose_text)
    policy = folder.policy
    to_name = None
    if url and url not in policy.mirrors and find_organiser_key(policy.organiser):
        to_name = require_room_for_mirrors((*policy.mirrors, url))

    def name_it() -> None:
        if to_name:
            name_mirrors(folder, to_name, int(time.time() * 1000))

    with showing_progress() as progress:
        result = publish(folder, target, progress, name_it)
    print(
        f"Published run {folder.id[:12]} to {target.name}: uploaded {result.uploaded_files:,} of {result.files:,} "
        f"files, {result.uploaded_bytes / 1e6:,.1f} MB."
    )
    if result.without_base:
        print("The base model was left out, as it is gated or isn't on this machine. Volunteers get it from the hub.")
    if url is None and target.served_at:
        print(f"If it is public, run this again with --public-url {target.served_at} to name it in the run.")
    elif url is None:
        print(
            "Peers read mirrors over HTTP(S) or S3 only. Once it is served so, run this again with --public-url URL "
            "to name it in the run, or have volunteers add --mirror URL."
        )
    elif url in policy.mirrors:
        print(
            f"The run {'now' if to_name else 'already'} names {url} as a mirror, by an amendment in {folder.path}. "
            f"A `bootstrap` that serves that folder passes it on, and so does: {command_line('amend', folder.path)}"
        )
        advise_on(url)
    else:
        print(
            f"The organiser's key isn't here, so the run doesn't name this mirror. Volunteers can add --mirror {url}, "
            "or the organiser can list it with `dipaco-peer amend DIR --mirrors`."
        )


def _target(url: str) -> Target:
    """Return the target for a URL. A bucket on the hub has no commits or folders, so it is an ordinary target."""
    return HubTarget(url) if url.startswith("hf://") and not url.startswith("hf://buckets/") else Target(url)


def _public_url(arguments: Namespace) -> str | None:
    """Return the URL at which peers would read the mirror, if it is known."""
    if arguments.public_url is not None:
        return read_mirror_urls([arguments.public_url], "--public-url")[0]
    return read_mirror_urls([arguments.url], "`publish`")[0] if arguments.url.startswith("s3://") else None


def require_consent(folder: RunFolder, given: bool) -> None:
    """Require --expose-text unless the run is open. A mirror checks no access, and any node tells anyone its URL."""
    if not given and not folder.policy.is_open:
        key = "an invitation" if folder.policy.by_invitation else "its ticket"
        raise DipacoError(
            f"This run's text goes only to those with {key}, but whoever can read a mirror would get all of it. If the "
            "text may be public, or only the right people can read that place, add --expose-text. Otherwise do "
            "without a mirror: `bootstrap` serves the text."
        )


def advise_on(url: str) -> None:
    """Print what peers need in order to read a mirror that the run names."""
    flag = f"--allow-mirror {shlex.quote(url)}"
    if is_plainly_private(url):
        print(f"{url} is at a private address, so only volunteers who add {flag} use it.")
    elif url.startswith("s3://") and custom_endpoint():
        print(
            f"Peers look for {url} at Amazon, unless they set AWS_ENDPOINT_URL as you have and add {flag}. "
            "If it has a public HTTP(S) address, name that instead."
        )
    elif url.startswith("s3://"):
        print(f"Peers read {url} anonymously, so let anyone read it. Those with credentials can add {flag}.")
