"""Finds a run's documents again in its sources: the sample, and those that must stay out of training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dipaco.data.plan import Plan
from dipaco.data.preparation import Preparation
from dipaco.data.sources import Sources
from dipaco.data.splits import Splits, choose_splits, content_hash
from dipaco.data.survey import Survey, documents_within
from dipaco.peer.using.loading import held_out
from dipaco.routing.routed import RoutedModel
from dipaco.routing.sharding import probe_files
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.progress import Progress
from dipaco.run.store import Blob

_PULL_THERE = "work in the folder that `init` made"


@dataclass(frozen=True)
class Reread:
    splits: Splits
    plan: Plan


def reread(
    folder: RunFolder,
    preparation: Preparation,
    config: Config,
    names: Sequence[str] | None,
    model: RoutedModel,
    progress: Progress,
) -> Reread:
    """Reads as `init` did. It refuses sources that don't give the same held-out documents."""
    validation, test, data = held_out(folder, "validation"), held_out(folder, "test"), config.data
    plan = preparation.plan_holding_out([content_hash(each) for each in (*validation, *test)])
    if plan:
        sources = plan.open_sources(data, names, range(1), 1)
    elif names:
        sources = Sources(names, data)
        sources.also_end_at(model.tokenizer.end_marker)
    else:
        raise DipacoError(
            f"{preparation.path.parent} doesn't say where the run's sources are: it has no usable "
            f"preparation/plan.json. Give them as --data, as `init` had them, or {_PULL_THERE}."
        )
    most = data.max_documents or math.inf
    if data.max_tokens:
        most = min(most, documents_within(data.max_tokens, Survey(sources.parts, progress, most), model.tokenizer))
    survey = Survey(sources.parts, progress, most, scan_bytes=data.scan_mb * 1e6)
    splits = choose_splits(survey, config, "the sources", len(validation))
    hashes = splits.held_out_hashes()
    if not (hashes == plan.held_out if plan else _are_the_runs(splits, folder, model)):
        raise DipacoError(
            "These sources don't give the run's held-out documents, so those couldn't be kept out of training. "
            f"Give --data exactly the sources that `init` had, in their order, or {_PULL_THERE}."
        )
    tokens = sum(shard.tokens for shard in folder.manifest.shards) // folder.manifest.config.router.overlap
    return Reread(splits, plan or Plan.of(folder.id, sources, survey, splits, tokens))


def _are_the_runs(splits: Splits, folder: RunFolder, model: RoutedModel) -> bool:
    """The run has no list of the probe split's documents. But they must give its probe files again."""
    if (tuple(splits.validation), tuple(splits.test)) != (held_out(folder, "validation"), held_out(folder, "test")):
        return False
    manifest = folder.manifest
    probes = probe_files(
        manifest.config, splits.probe, model.tokenizer, lambda documents: model.router.route(model.featurise(documents))
    )
    return [Blob.of(probe) for probe in probes] == [shard.probe for shard in manifest.shards]
