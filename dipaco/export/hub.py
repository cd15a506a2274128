"""Uploads an export to a model repository on the Hugging Face hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo, constants, errors
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from dipaco.run.errors import DipacoError, plain
from dipaco.run.events import Progress
from dipaco.run.hub import LOG_IN, causes, proxy_problem, wait_out_rate_limits

logger = logging.getLogger(__name__)
TAG = "dipaco"
PATIENCE_SECONDS = 30
MAX_LICENCE_CHARACTERS = 500
_IN_A_NEW_REPOSITORY = {".gitattributes", "README.md"}
# An earlier export's, which would be loaded in place of the new files, or on top of them.
_REPLACED = [
    *("model*.safetensors*", "config.json", "generation_config.json", "modeling_dipaco.py", "tokenizer*.json"),
    *("adapter_config.json", "adapter_model.safetensors", "model-*.gguf", "Modelfile"),
]


class Repository:
    """Makes or checks a repository before the export, so that a refusal comes at once."""

    def __init__(self, name: str, public: bool, run: str) -> None:
        if name.count("/") != 1:
            raise DipacoError(f"{plain(name)!r} is not a repository's name. Give --push OWNER/NAME.")
        self.name = name
        with self._explaining():
            HfApi().create_repo(name, private=not public, exist_ok=True)
            found = HfApi().model_info(name, timeout=PATIENCE_SECONDS)
        if bool(found.private) == public:
            remedy = "Leave out --public" if public else "Add --public if anyone may have this model"
            raise DipacoError(f"{name} is {'private' if public else 'public'}. {remedy}, or give another name.")
        files = {each.rfilename for each in found.siblings or ()}
        if tag_of(run) not in (found.tags or ()) and files - _IN_A_NEW_REPOSITORY:
            raise DipacoError(
                f"{name} has files that are not an export's of this run, which this could replace. Give another name."
            )
        self._licence = _licence_in(found)

    def licence_for(self, base: str | None) -> dict[str, str]:
        """Return the card's fields for the licence: the base's, or else those that the repository's owner has set."""
        if base:
            try:
                return _licence_in(HfApi().model_info(base, timeout=PATIENCE_SECONDS)) or self._licence
            except Exception as error:  # the client has many kinds of failure
                logger.warning("The licence of %s can't be read (%s). Add it to the card.", base, _first_line(error))
        return self._licence

    def upload(self, folder: Path, is_kept: bool, progress: Progress) -> None:
        """Replace any earlier export."""
        progress("Uploading", 0, 1)
        kept = f" The export is complete, so `hf upload {self.name} {folder}` can send it." * is_kept
        with self._explaining(kept), disable_progress_bars():  # the client's bars would break ours
            HfApi().upload_folder(
                repo_id=self.name, folder_path=folder, delete_patterns=_REPLACED, commit_message="Export a DiPaCo run"
            )
        progress("Uploading", 1, 1)

    @contextmanager
    def _explaining(self, more: str = "") -> Iterator[None]:
        try:
            wait_out_rate_limits()
            yield
        except Exception as error:  # the client has many kinds of failure
            problem = f"Can't push to {plain(self.name)}: {_first_line(error)}"
            raise DipacoError(f"{problem}. {_remedy(error)}{more}") from None


def tag_of(run: str) -> str:
    return f"{TAG}-run-{run[:12]}"


def address_of(name: str) -> str:
    return f"{constants.ENDPOINT}/{name}"


def _licence_in(model: ModelInfo) -> dict[str, str]:
    found = {key: model.card_data and model.card_data.get(key) for key in ("license", "license_name", "license_link")}
    fields = {key: each for key, each in found.items() if isinstance(each, str) and len(each) <= MAX_LICENCE_CHARACTERS}
    if "://" not in fields.get("license_link", "://"):  # a file in that repository
        fields["license_link"] = f"{address_of(model.id)}/blob/main/{fields['license_link']}"
    return fields


def _first_line(error: Exception) -> str:
    return plain(str(error).strip().partition("\n")[0] or type(error).__name__, 200).rstrip(".")


def _remedy(error: Exception) -> str:
    if isinstance(error, errors.HFValidationError):
        return "Give --push OWNER/NAME."
    status = next((each.response.status_code for each in causes(error) if isinstance(each, errors.HfHubHTTPError)), 0)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return f"Check the owner's name. With a token that may write there, {LOG_IN}"
    return proxy_problem(error) or "Check the connection, then try again."
