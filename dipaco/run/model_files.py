"""The files of a model that the organiser names: a folder, or OWNER/NAME[@REVISION] on the hub."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from dipaco.run.errors import DipacoError, plain

CONFIG = "config.json"
SETTINGS = (CONFIG, "generation_config.json", "adapter_config.json")
TOKENIZER = (
    *SETTINGS,
    *("tokenizer*.json", "tekken.json", "*.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_SETTINGS_BYTES = 32_000_000
_LFS_POINTER = b"version https://git-lfs"


def is_folder(source: str) -> bool:
    return Path(source).expanduser().is_dir()


@dataclass(frozen=True)
class ModelFiles:
    source: str
    folder: Path  # for a model on the hub, in the client's cache
    commit: str | None = None  # of a model on the hub

    @classmethod
    def fetch(cls, source: str, patterns: Sequence[str], commit: str | None = None) -> "ModelFiles":
        """`transformers` takes a download that failed for a file that the model lacks, so they are fetched here."""
        found = cls(source, Path(source).expanduser()) if is_folder(source) else _download(source, patterns, commit)
        for file in sorted(found.folder.iterdir()):
            if file.is_file() and any(fnmatch(file.name, pattern) for pattern in patterns):
                refuse_pointer(file)
        return found

    def settings(self, name: str) -> dict[str, Any]:
        """As written, without the defaults that `transformers` would add. Empty if there is no such file."""
        if not (file := self.folder / name).is_file():
            return {}
        if file.stat().st_size > MAX_SETTINGS_BYTES:
            raise ValueError(f"its {name} is over the limit of {MAX_SETTINGS_BYTES:,} bytes")
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"its {name} is not a JSON object: {error}") from None

    def weights(self) -> list[Path]:
        """Fetches them, and checks that each file is whole."""
        from safetensors import SafetensorError, safe_open

        index = self.fetch(self.source, [WEIGHTS, WEIGHTS_INDEX], self.commit).settings(WEIGHTS_INDEX)
        names = [WEIGHTS] if (self.folder / WEIGHTS).is_file() else sorted(set(index.get("weight_map", {}).values()))
        if not names:
            raise DipacoError(
                f"{plain(self.source, 1000)} has no {WEIGHTS}, and weights in a pickle are never read, as it can run "
                "code. If you trust them, load them with transformers and call `save_pretrained`."
            )
        self.fetch(self.source, names, self.commit)
        for name in names:
            try:
                safe_open(self.folder / name, "numpy")
            except (SafetensorError, FileNotFoundError):
                raise DipacoError(
                    f"{plain(str(self.folder / name), 1000)} is missing, cut short or damaged. "
                    "Delete what there is of it, and fetch it again."
                ) from None
        return [self.folder / name for name in names]


def refuse_pointer(file: Path) -> None:
    with file.open("rb") as opened:
        if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise DipacoError(
                f"{plain(str(file), 1000)} is a Git LFS pointer, and not the file itself. Install Git LFS and run "
                "`git lfs pull` in that clone, or give the model's name on the hub."
            )


@contextmanager
def explaining(kind: str, source: str, choices: str) -> Iterator[None]:
    """Turns the libraries' many kinds of failure into one message. `kind` is what the source is wanted as."""
    try:
        yield
    except DipacoError:
        raise
    except Exception as error:  # `tokenizers` raises the bare class
        raise DipacoError(f"The {kind} {plain(source, 1000)} {_problem(error, choices)}") from None


def _download(source: str, patterns: Sequence[str], commit: str | None) -> ModelFiles:
    from huggingface_hub import HfApi, snapshot_download  # only a run that names a model pays for the import
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    from dipaco.run.hub import after_rate_limit

    if source.startswith(("/", ".", "~")) or Path(source).exists():
        raise ValueError("it is not a folder")
    name, _, revision = source.partition("@")
    commit = commit or after_rate_limit(lambda: HfApi().resolve_revision(name, revision=revision or None)).resolved
    disable_progress_bars()
    folder = Path(snapshot_download(name, revision=commit, allow_patterns=list(patterns)))
    folder.mkdir(parents=True, exist_ok=True)  # there is none if no file matched
    return ModelFiles(source, folder, commit)


def _problem(error: Exception, choices: str) -> str:
    from huggingface_hub import errors

    from dipaco.run.hub import LOG_IN, causes, connection_problem

    for cause in causes(error):
        if isinstance(cause, errors.GatedRepoError):
            return f"is gated. Accept its terms on its page on the hub, then {LOG_IN}"
        if isinstance(cause, errors.RepositoryNotFoundError):
            return f"is neither a folder nor on the hub. Check its name or, if it is private, {LOG_IN}"
        if isinstance(cause, errors.RevisionNotFoundError):
            return "names a revision that the model doesn't have. Give a branch, a tag or a commit after the @."
    first_line = plain(str(error).strip().partition("\n")[0], 200)
    return connection_problem(error) or f"can't be loaded ({first_line}). {choices}"
