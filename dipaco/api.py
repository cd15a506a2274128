"""The public Python API: these names and no others. docs/reference/python.md describes them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TokenizersBackend

from dipaco.data.readers.chats import BadChat, conversation_of
from dipaco.data.readers.labels import BadLabel, label_of, labels_in, with_label
from dipaco.data.sources import Sources
from dipaco.model.device import choose_device
from dipaco.model.sampling import Sampling
from dipaco.routing.scoring import AssistantScore, PathScore, Score
from dipaco.run import serving_defaults
from dipaco.run.base_model import Bits
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.events import Progress, silent
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key, organiser_key_path
from dipaco.run.presets import load_config
from dipaco.serving.pulling import Source
from dipaco.serving.server import Options, serving
from dipaco.storage.locks import at_one_moment
from dipaco.storage.logs import load_logs
from dipaco.training.train import train
from dipaco.workflows.baseline import Baseline, Comparison
from dipaco.workflows.chat import Chat
from dipaco.workflows.evaluate import Evaluation, ValueScore, evaluate
from dipaco.workflows.export import Request, export, load_alone
from dipaco.workflows.following import Follower
from dipaco.workflows.generate import path_named
from dipaco.workflows.init import create_run
from dipaco.workflows.live_model import LiveModel, Reply
from dipaco.workflows.load_model import SplitName, held_out, open_model
from dipaco.workflows.model_card import Figures, Format
from dipaco.workflows.open_result import opened
from dipaco.workflows.report.page import write_report

__all__ = ["AssistantScore", "Config", "DipacoError", "Figures", "PathScore", "Run", "Score", "init", "load_config"]
__all__ += ["Baseline", "Comparison", "Evaluation", "ValueScore"]
__all__ += ["Chat", "Reply", "Sampling"]
PathName = str | PathLike[str]
Document = str | Sequence[Mapping[str, Any]]  # a text, or the turns of a conversation


class Run:
    """A folder from `init`, `train` or `pull`. Each call reads it as it is then."""

    def __init__(self, folder: PathName, device: str = "auto") -> None:
        self.folder = RunFolder.open(Path(folder)).path
        self._device = choose_device(device)

    @property
    def config(self) -> Config:
        """The run's settings, as amended."""
        return self._open().manifest.config

    @property
    def paths(self) -> list[str]:
        """The names of the paths that the run has now, such as "0,1"."""
        return [path.name for path in self._open().topology.paths]

    def train(self, progress: Progress = silent, *, synchronous: bool = False) -> None:
        """Train the run on this machine until it is complete, resuming where it stopped."""
        train(self._open(), self._device, progress, synchronous)

    def route(self, texts: Sequence[Document]) -> list[str]:
        """Return the name of the path that the router chooses for each text or conversation."""
        folder, logs = at_one_moment(self.folder, lambda folder: (folder, load_logs(folder)))
        model = open_model(folder, self._device, logs=logs)
        documents = model.tokenizer.encode(list(_documents(texts, "route")))
        if not all(map(len, documents)):
            raise DipacoError("An empty text, or turns that the chat template refuses, can't be routed. Leave it out.")
        return [model.path_names[path] for path in model.route(documents)] if documents else []

    def evaluate(
        self,
        texts: Iterable[Document] | None = None,
        *,
        split: SplitName | None = None,
        reroute: int | None = None,
        early_stop: bool = False,
        milestone: int | None = None,
        by: Iterable[object] | None = None,
        baseline: bool = False,
    ) -> Evaluation:
        """Score some texts or conversations, or a held-out split, which by default is the validation split.

        `by` has a value for each text, such as its source. With `baseline`, the starting model scores them too.
        """
        if split not in (None, "validation", "test") or (split and texts is not None):
            raise DipacoError('Give `evaluate` either texts, or split="validation" or "test".')
        given = None if texts is None else _documents(texts, "evaluate")
        given = given if by is None else iter(_labelled(list(given or ()), by))
        with opened(self.folder, milestone, early_stop) as (folder, logs):
            model = open_model(folder, self._device, early_stop=early_stop, logs=logs)
            documents = given or held_out(folder, split or "validation")
            return evaluate(
                model, documents, reroute=reroute, by_label=by is not None, baseline=baseline, held_out=given is None
            )

    def report(
        self, out: PathName, *, prompts: Sequence[str] = (), early_stop: bool = False, milestone: int | None = None
    ) -> None:
        """Write one self-contained HTML page on the run, with samples from these prompts or from held-out text."""
        write_report(self.folder, Path(out), self._device, prompts, milestone=milestone, early_stop=early_stop)

    def chat(
        self,
        *,
        system: str | None = None,
        tokens: int | None = None,
        sampling: Sampling | None = None,
        path: str | None = None,
        raw: bool = False,
        early_stop: bool = False,
        milestone: int | None = None,
    ) -> Chat:
        """Load the model for a conversation, or with a base model for a text that it continues."""
        model = LiveModel(Follower(self.folder, milestone, early_stop), self._device)
        return Chat(model, sampling or Sampling(), tokens, system, path, raw)

    @contextmanager
    def serve(
        self,
        *,
        host: str = serving_defaults.HOST,
        port: int = serving_defaults.PORT,
        api_key: str | None = None,
        max_tokens: int = serving_defaults.MAX_TOKENS,
        max_queue: int = serving_defaults.MAX_QUEUE,
        cache_gb: float = serving_defaults.CACHE_GB,
        refresh: float = serving_defaults.REFRESH_SECONDS,
        initial_peers: Sequence[str] = (),
        invitation: str | None = None,
        early_stop: bool = False,
        milestone: int | None = None,
    ) -> Iterator[str]:
        """Serve OpenAI's API in the background until the `with` block ends, and yield its base URL."""
        options = Options(host, port, api_key, max_tokens, max_queue, cache_gb, refresh, early_stop, milestone)
        source = Source([initial_peers] if isinstance(initial_peers, str) else initial_peers, invitation)
        with serving(self.folder, self._device, options, source) as server:
            yield server.url

    def load_path(
        self, path: str | None = None, *, early_stop: bool = False, milestone: int | None = None
    ) -> tuple[PreTrainedModel, TokenizersBackend]:
        """Return one path as a `transformers` model, with its tokenizer."""
        with opened(self.folder, milestone, early_stop) as (folder, logs):
            model, tokenizer = load_alone(folder, logs, path_named(folder.topology, path), early_stop, self._device)
        return model.to(self._device), tokenizer

    def export(
        self,
        path: str | None = None,
        out: PathName | None = None,
        *,
        merged: bool = False,
        format: Format = "transformers",
        bits: Bits | None = None,
        push: str | None = None,
        public: bool = False,
        evaluate: bool = True,
        early_stop: bool = False,
        milestone: int | None = None,
    ) -> Figures | None:
        """Write the whole model or one path to a folder, or to the hub. Return its scores, if it was scored."""
        with opened(self.folder, milestone, early_stop) as (folder, logs):
            request = Request(
                out=None if out is None else Path(out),
                path=None if path is None else path_named(folder.topology, path),
                early_stop=early_stop,
                merged=merged,
                format=format,
                bits=bits,
                push=push,
                public=public,
                evaluate=evaluate,
            )
            return export(folder, logs, request, self._device).figures

    def _open(self) -> RunFolder:
        return RunFolder.open(self.folder)


def init(
    folder: PathName, config: Config, data: Sequence[PathName], device: str = "auto", progress: Progress = silent
) -> Run:
    """Make a run in a new folder from these sources, signed with this user's organiser key."""
    sources = Sources([fspath(each) for each in ([data] if isinstance(data, str | PathLike) else data)], config.data)
    create_run(Path(folder), config, sources, Key.load_or_create(organiser_key_path()), choose_device(device), progress)
    return Run(folder, device)


def _labelled(documents: Sequence[str], by: Iterable[object]) -> Sequence[str]:
    if isinstance(by, str) or len(values := list(by)) != len(documents):
        raise DipacoError(
            "`by` takes one value for each of the texts, such as its source. Give two lists of one length."
        )
    try:
        labelled = [with_label(text, label_of(value)) for text, value in zip(documents, values, strict=True)]
    except BadLabel as error:
        raise DipacoError(f"`by` has a value with {error}. Give short texts, numbers, booleans or None.") from None
    labels_in(labelled)
    return labelled


def _documents(texts: Iterable[Document], method: str) -> Iterator[str]:
    if isinstance(texts, str):
        raise DipacoError(f"`{method}` takes a list of texts, and got one string. Put it in a list.")
    for text in texts:
        if not isinstance(text, str | list | tuple):
            raise DipacoError(f"`{method}` takes a list of texts or of conversations, each a list of turns.")
        try:
            yield text if isinstance(text, str) else conversation_of({"turns": list(text)})
        except BadChat as error:
            raise DipacoError("A conversation {}. {}.".format(*error.args)) from None
