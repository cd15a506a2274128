"""`publish`."""

import time
from argparse import Namespace

from dipaco.cli.mirror_advice import advise_on, require_consent
from dipaco.cli.prepare import open_prepared
from dipaco.cli.terminal import command_line, showing_progress
from dipaco.run.keys import find_organiser_key
from dipaco.run.mirror_urls import read_mirror_urls
from dipaco.workflows.publish import name_mirrors, publish, require_room_for_mirrors
from dipaco.workflows.publish_hub import HubTarget
from dipaco.workflows.publish_target import Target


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
    """A bucket on the hub has no commits and no folders."""
    return HubTarget(url) if url.startswith("hf://") and not url.startswith("hf://buckets/") else Target(url)


def _public_url(arguments: Namespace) -> str | None:
    if arguments.public_url is not None:
        return read_mirror_urls([arguments.public_url], "--public-url")[0]
    return read_mirror_urls([arguments.url], "`publish`")[0] if arguments.url.startswith("s3://") else None
