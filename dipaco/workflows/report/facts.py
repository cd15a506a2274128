"""Gathers what a report says. It reads the logs, the weights and the held-out text, and so never a volunteer's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from dipaco.data.tokenizer import in_batches
from dipaco.monitoring.history import History
from dipaco.monitoring.status import Status, build_status
from dipaco.routing.routed_model import RoutedModel
from dipaco.run.events import Progress
from dipaco.run.folder import RunFolder
from dipaco.storage.switching import Logs
from dipaco.workflows.evaluate import Evaluation, evaluate
from dipaco.workflows.load_model import added_held_out, held_out
from dipaco.workflows.report.charts import Chart, chart_of
from dipaco.workflows.report.samples import Sample, held_out_prompts, write_samples
from dipaco.workflows.report.words import typical_words

CURVE_POINTS = 200
MOST_DOCUMENTS = 4000  # that are routed to find typical words


@dataclass(frozen=True)
class PathText:
    """What a path reads, as far as the held-out text shows it."""

    name: str
    share: float  # of the documents
    words: list[str]


@dataclass(frozen=True)
class Facts:
    status: Status
    score: Evaluation  # on the validation split
    added: Evaluation | None  # on that of the text that was added later
    charts: list[Chart]
    paths: list[PathText]
    samples: list[Sample]


def gather(folder: RunFolder, logs: Logs, model: RoutedModel, prompts: Sequence[str], progress: Progress) -> Facts:
    by_path = _held_out_by_path(folder, model, progress)
    asked = [(prompt, folder.config.is_chat) for prompt in prompts]
    if not asked and not folder.config.data.allow_local:  # such a model may repeat a volunteer's own text
        asked = held_out_prompts(model.tokenizer, by_path)
    samples = write_samples(model, asked, progress)  # early, as it may refuse a prompt
    score = evaluate(model, held_out(folder, "validation"), progress, baseline=True)
    texts = added_held_out(folder, "validation")
    added = evaluate(model, texts, progress, baseline=True) if texts else None
    total = sum(map(len, by_path))
    paths = [
        PathText(name, len(own) / max(1, total), words)
        for name, own, words in zip(model.path_names, by_path, typical_words(by_path), strict=True)
    ]
    status = build_status(logs, history=(history := History()))
    return Facts(status, score, added, _charts(history, len(paths)), paths, samples)


def _held_out_by_path(folder: RunFolder, model: RoutedModel, progress: Progress) -> list[list[str]]:
    """Divide the held-out documents as the shards were divided. A folder has them even without its token files."""
    splits = [read(folder, split) for read in (held_out, added_held_out) for split in ("validation", "test")]
    texts = list(filter(None, chain(*zip_longest(*splits))))[:MOST_DOCUMENTS]
    by_path: list[list[str]] = [[] for _ in model.path_names]
    done = 0
    for batch in in_batches(texts):
        kept = [pair for pair in zip(batch, model.tokenizer.encode(batch), strict=True) if len(pair[1])]
        paths = model.route([tokens for _, tokens in kept]) if kept and len(by_path) > 1 else [0] * len(kept)
        for (text, _), path in zip(kept, paths, strict=True):
            by_path[path].append(text)
        progress("Routing held-out text", done := done + len(batch), len(texts))
    return by_path


def _charts(history: History, paths: int) -> list[Chart]:
    points = history.curve(paths, CURVE_POINTS)
    curves = {
        "Training loss": [(each.tokens, each.loss) for each in points if each.loss is not None],
        "Held-out perplexity": [(each.tokens, each.held_out_perplexity) for each in points if each.held_out_perplexity],
    }
    return [chart_of(title, curve, points[-1].tokens) for title, curve in curves.items() if curve]
