"""Where a mirror has a file whose usual folder is full: blobs/3fa9... is then overflow/blobs/3f/3fa9..."""

import re


def overflow_name(name: str) -> str:
    """Not below the usual folder, which may have no room even for a subfolder."""
    folder, _, file = name.rpartition("/")
    return f"overflow/{folder}/{file[:2]}/{file}"


def usual_name(name: str) -> str:
    return re.sub(r"^overflow/(.+)/../([^/]+)$", r"\1/\2", name)
