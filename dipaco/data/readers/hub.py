"""Datasets on the hub. `datasets` says which files make up a split; each is then streamed as a part of its own."""

import dataclasses
import glob
import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import datasets
from huggingface_hub import HfApi, HfFileSystem, constants, errors
from huggingface_hub.utils import disable_progress_bars, httpx  # type: ignore[attr-defined]

from dipaco.data.readers.fields import texts_of
from dipaco.data.readers.formats import READABLE, format_of, read_file, unless_empty
from dipaco.data.readers.hub_names import SYNTAX, HubName
from dipaco.data.readers.reading import Context, Reading, Row, shown, some_of
from dipaco.run.errors import DipacoError, plain
from dipaco.run.hub import LOG_IN, proxy_problem, wait_out_rate_limits

ANSWER_SECONDS = 10
# Builders that hold text, and run nothing that a dataset brings along, as one for pickles would.
_BUILDERS = {"Json", "Csv", "Text", "Parquet", "Arrow", "WebDataset", "Xml", "HDF5", "Lance", "Vortex"}
_NO_BEARING_ON_ROWS = {"name", "version", "data_dir", "data_files", "description", "features", "sep"}
_ADDED_BY_DATASETS = {"__key__", "__url__"}
_NOT_DATA = re.compile(r"(^|/)(\.|(readme|licen[cs]e|dataset_infos?)\.\w+$)", re.IGNORECASE)
_OUTSIDE = "has data outside its repository or revision, which can't be pinned. Download it, and give its folder."


@dataclasses.dataclass(frozen=True)
class HubFile:
    dataset: HubName  # with a commit, a config and a split
    path: str
    size: int
    is_plain: bool  # in a format that is read here, with no options from the dataset's card
    context: Context
    modified_ns: int = 0

    @property
    def name(self) -> str:
        return _root(self.dataset) + self.path

    @property
    def identity(self) -> str:
        return self.name

    def fingerprint(self, whole: bool) -> str:
        return hashlib.sha256(self.name.encode()).hexdigest()  # the commit in it fixes every byte

    def rows(self) -> Iterator[Row]:
        reading = Reading(self.name, self.context, alone=False)
        with _explaining(self.name):
            yield from unless_empty(self._streamed(reading) if self.is_plain else self._built(reading), reading)

    def _streamed(self, reading: Reading) -> Iterator[Row]:
        with HfFileSystem().open(self.name, "rb") as remote, io.BufferedReader(_Remote(remote, self.name)) as file:
            yield from read_file(file, self.path, reading)

    def _built(self, reading: Reading) -> Iterator[Row]:
        reading.unit = "row"
        builder = _builder(self.dataset, data_files={"train": glob.escape(self.path)})
        if getattr(builder.config, "na_values", ()) is None and not builder.info.features:
            # To pandas, "NA" and "None" are no text. Declared columns of numbers may rely on that.
            builder.config.keep_default_na, builder.config.na_values = False, [""]
        stream = builder.as_streaming_dataset("train")
        if stream.features:
            stream = stream.decode(False)  # images and sound are never needed
        records = ({name: row[name] for name in row if name not in _ADDED_BY_DATASETS} for row in stream)
        yield from texts_of(enumerate(records, 1), reading)


def open_hub(name: HubName, context: Context) -> tuple[str, list[HubFile]]:
    """Return the name with its commit, config and split filled in, and its files in order."""
    with _explaining(str(name)):
        # Asked first because, unlike `datasets`, it fails at once and never falls back on a stale cache.
        info = HfApi().dataset_info(
            name.repository, revision=name.revision, timeout=ANSWER_SECONDS, expand=["sha", "siblings"]
        )
        commit = info.sha
        builder = _builder(dataclasses.replace(name, revision=commit))
        splits = {str(split): files for split, files in builder.config.data_files.items()}
        pinned = HubName(name.repository, commit, builder.config.name, _split(name, list(splits), context))
        urls, root = splits[str(pinned.split)], _root(pinned)
        if not all(url.startswith(root) for url in urls):  # `datasets` lets another revision pass
            raise DipacoError(f"{shown(name)} {_OUTSIDE}")
        hub, options = HfFileSystem(), _has_options(builder.config)
        if len(builder.builder_configs) <= 1:  # or the rest may be another config's
            in_splits = {url.removeprefix(root) for each in splits.values() for url in each}
            _note_the_rest(pinned, {each.rfilename for each in info.siblings or ()} - in_splits, context)
        files = [
            HubFile(pinned, url.removeprefix(root), hub.size(url), bool(format_of(url)) and not options, context)
            for url in urls
        ]
    return str(pinned), files


def _note_the_rest(dataset: HubName, paths: set[str], context: Context) -> None:
    if rest := sorted(path for path in paths if format_of(path) and not _NOT_DATA.search(path)):
        context.note(
            "were in no split",
            f"Not read in hf://{dataset.repository} (in no split): {some_of(rest)}. "
            "To read them, download them and give their folder.",
        )


def _root(dataset: HubName) -> str:
    return f"hf://datasets/{dataset.repository}@{dataset.revision}/"


def _builder(dataset: HubName, **options: object) -> Any:
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it would call a third host
    datasets.disable_progress_bars()
    disable_progress_bars()
    name = f"hf://datasets/{dataset.repository}"  # in full, or a local folder of that name would be taken
    builder = datasets.load_dataset_builder(name, dataset.config, revision=dataset.revision, **options)
    if _BUILDERS.isdisjoint(kind.__name__ for kind in type(builder).__mro__):
        raise DipacoError(f"{shown(dataset)} does not hold text. Name a dataset of {READABLE}.")
    return builder


def _has_options(config: Any) -> bool:
    usual = type(config)()
    names = {field.name for field in dataclasses.fields(config)} - _NO_BEARING_ON_ROWS
    return any(getattr(config, name) != getattr(usual, name) for name in names)


def _split(name: HubName, splits: list[str], context: Context) -> str:
    split = name.split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise DipacoError(f"{shown(name)} has no split {split!r}, only: {plain(', '.join(splits))}. Write {SYNTAX}.")
    if not name.split and (others := plain(", ".join(other for other in splits if other != split))):
        context.note("had other splits", f"Of {shown(name)}, the split {split!r} is read, and not: {others}.")
    return split


class _Remote(io.RawIOBase):
    """Explains the network's failures where they happen, so that no reader takes them for damage to the file."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name = file, name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with _explaining(self._name):
            return int(self._file.readinto(buffer))


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        wait_out_rate_limits()
        yield
    except DipacoError:
        raise
    except Exception as error:  # these libraries raise every kind, and each is about the dataset or the network
        raise DipacoError(f"{shown(name)} {_problem(error)}") from None


def _problem(error: Exception) -> str:
    text = plain(" ".join(str(error).split()) or type(error).__name__)
    if isinstance(error, errors.GatedRepoError) or "gated dataset" in text:
        return f"is gated. Ask for access on its page on the hub, then {LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"is not on the hub. Check its name or, if it is private, {LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "names a revision that the dataset doesn't have. Give a branch, a tag or a commit after the @."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "can't be read while HF_HUB_OFFLINE is set. Unset it, or download the files and give their folder."
    if "429 Too Many Requests" in text:
        return f"can't be fetched, as the hub keeps limiting your requests. Try later or, for a higher limit, {LOG_IN}"
    if proxy := proxy_problem(error):
        return f"can't be fetched. {proxy}"
    if isinstance(error, httpx.TransportError | ConnectionError | errors.HfHubHTTPError):
        return f"can't be fetched from {constants.ENDPOINT} ({text}). Check the connection, then try again."
    if "files don't belong to" in text:
        return _OUTSIDE
    if "scripts are no longer supported" in text:
        return "is built by a script, and no dataset's code is run. Try its Parquet copy: add @refs/convert/parquet."
    if configs := re.search(r"(?:available configs|not found\. Available): \[(.*?)(\]|$)", text):
        return f"needs one of its configs named: {configs[1]}. Write {SYNTAX}."
    return f"can't be read by the datasets library ({text}). Download its files, and give their folder."
