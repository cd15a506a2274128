"""Publishes to a repository on the Hugging Face hub, within its limits on commits an hour and entries a folder."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, RepoFile, errors, hf_hub_url, parse_hf_uri
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    disable_progress_bars,
    hf_raise_for_status,
    http_backoff,
)

from dipaco.run.hub import LOG_IN, proxy_problem, wait_out_rate_limits
from dipaco.run.mirror_urls import overflow_name, usual_name
from dipaco.workflows.publish import Target

FILES_IN_A_COMMIT = 250  # the hub gives a commit a minute, and checks each file in it
FILES_IN_A_FOLDER = 9_000  # of the hub's 10,000 entries


class HubTarget(Target):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        with self._explaining():
            self._uri = parse_hf_uri(url.rstrip("/"))
        self._prefix = f"{self._uri.path_in_repo}/" if self._uri.path_in_repo else ""
        self.served_at = self._link("").rstrip("/")

    def sizes(self, folder: str) -> dict[str, int]:
        return {
            usual_name(name): size for name, size in self._files.items() if usual_name(name).startswith(f"{folder}/")
        }

    def read(self, name: str, limit: int) -> bytes | None:
        if (name := self._stored_name(name)) not in self._files:
            return None
        if not self._files[name]:
            return b""
        with self._explaining():
            headers = {**build_hf_headers(), "Range": f"bytes=0-{limit - 1}"}
            hf_raise_for_status(response := http_backoff("GET", self._link(name), headers=headers))
        return response.content[:limit]

    def upload(self, files: Mapping[str, Path], check: Callable[[str], object], report: Callable[[int], None]) -> None:
        names, filled = list(files), Counter(name.rpartition("/")[0] for name in self._files)
        for start in range(0, len(names), FILES_IN_A_COMMIT):
            batch = {}
            for name in names[start : start + FILES_IN_A_COMMIT]:
                check(name)
                if (stored := self._stored_name(name)) not in self._files:
                    filled[folder := name.rpartition("/")[0]] += 1
                    stored = name if filled[folder] <= FILES_IN_A_FOLDER else overflow_name(name)
                batch[stored] = files[name]
            with self._explaining(), disable_progress_bars():
                self._commit(batch)
            self._files.update({name: source.stat().st_size for name, source in batch.items()})
            report(start + len(batch))

    def _commit(self, files: Mapping[str, Path]) -> None:
        wait_out_rate_limits()
        operations = [CommitOperationAdd(self._prefix + name, source) for name, source in files.items()]
        uri, message = self._uri, "Publish files of a DiPaCo run"
        HfApi().create_commit(uri.id, operations, commit_message=message, repo_type=uri.type, revision=uri.revision)

    @cached_property
    def _files(self) -> dict[str, int]:
        """The sizes of the repository's files, by the names that they are stored under."""
        with self._explaining(), suppress(errors.RemoteEntryNotFoundError):
            return self._list()
        return {}

    def _list(self) -> dict[str, int]:
        wait_out_rate_limits()
        uri = self._uri
        found = HfApi().list_repo_tree(
            uri.id, uri.path_in_repo, recursive=True, repo_type=uri.type, revision=uri.revision
        )
        return {each.path.removeprefix(self._prefix): each.size for each in found if isinstance(each, RepoFile)}

    def _stored_name(self, name: str) -> str:
        return overflow_name(name) if overflow_name(name) in self._files else name

    def _link(self, name: str) -> str:
        return hf_hub_url(self._uri.id, self._prefix + name, repo_type=self._uri.type, revision=self._uri.revision)

    def _remedy(self, error: Exception) -> str:
        if isinstance(error, errors.HfUriError):
            return "Give a URL such as hf://datasets/OWNER/NAME."
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return "That is the hub's rate limit. In an hour, the same command resumes."
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            return (
                f"Make the repository and its branch if they don't exist. With a token that may write to it, {LOG_IN}"
            )
        return proxy_problem(error) or super()._remedy(error)
