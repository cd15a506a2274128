"""What an organiser should know on naming a mirror."""

import shlex

from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.mirror_urls import is_plainly_private
from dipaco.storage.s3_links import custom_endpoint


def require_consent(folder: RunFolder, given: bool) -> None:
    """A mirror checks no ticket or invitation, and any node tells its URL to anyone."""
    if not given and not folder.policy.is_open:
        key = "an invitation" if folder.policy.by_invitation else "its ticket"
        raise DipacoError(
            f"This run's text goes only to those with {key}, but whoever can read a mirror would get all of it. If the "
            "text may be public, or only the right people can read that place, add --expose-text. Otherwise do "
            "without a mirror: `bootstrap` serves the text."
        )


def advise_on(url: str) -> None:
    """What peers need in order to read a mirror that the run names."""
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
