"""Tells an organiser what became of their data."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from dipaco.averaging.probe import SAMPLES
from dipaco.averaging.rules import HARMLESS_EPOCHS
from dipaco.cli.terminal import stderr
from dipaco.data.chat_template import default_template
from dipaco.data.sizing import MOST_CUT
from dipaco.data.survey import DocumentCounts
from dipaco.monitoring.data_status import DataStatus, ShardStatus, data_status
from dipaco.run.auto_shape import most_epochs
from dipaco.run.config import Config
from dipaco.run.errors import plain
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import Manifest
from dipaco.run.token_layout import probe_layout
from dipaco.workflows.sign_index import as_ranges

MANY_EPOCHS = 8


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        stderr.print(f"note: {note}")


def describe_sizing(asked: Config, made: Config) -> Iterator[str]:
    """Yield a note for each setting that `init` changed to suit the corpus."""
    if asked.data.packing == "auto" and made.data.packing == "chunks":
        yield f"The documents don't fill length buckets up to {made.model.context:,} tokens, so they are joined."
    if asked.training.auto:
        chosen = ", ".join(f"{name} = {getattr(made.training, name):,}" for name in asked.training.auto)
        yield f"For this model and this much text, it chose: {chosen}. To change one, give --set training.NAME=VALUE."
    if made.swarm.screening and not made.probes_changes:
        yield "The rounds are too short for loss probes, so changes are only clipped. Admit only those you trust."
    if asked.data.max_epochs and (tokens := made.training.tokens_per_path) < asked.training.tokens_per_path:
        yield (
            f"The corpus is small, so each path trains on {tokens:,} tokens and not {asked.training.tokens_per_path:,} "
            f"(data.max_epochs is {asked.data.max_epochs:g}). More text gives a longer run and a better model."
        )


def describe_chats(manifest: Manifest) -> Iterator[str]:
    """Yield a note on how a run with conversations writes them."""
    if manifest.config.is_chat and manifest.markers:
        is_ours = manifest.markers.chat_templates["default"].endswith(default_template(""))
        whose = "a plain chat template, as the tokenizer has none" if is_ours else "the tokenizer's chat template"
        yield f"Conversations are written with {whose}. The loss is on the assistant's turns."


def describe_tally(tally: DocumentCounts) -> str:
    left_out = tally.read - tally.kept
    lines = [f"Read {tally.read:,} documents: kept {tally.kept:,}, left out {left_out:,}."]
    for reason, count in sorted(tally.left_out.items(), key=lambda pair: -pair[1]):
        example = f" (first: {plain(tally.examples[reason], 1000)})" if reason in tally.examples else ""
        lines.append(f"  {count:,} {reason}{example}")
    if tally.tokens_cut:
        lines.append(f"Of the kept documents, {tally.tokens_cut:,} tokens are left out as less than the least bucket.")
    if tally.conversations_cut:
        lines.append(
            f"{tally.conversations_cut:,} of the conversations are longer than model.context, and are cut into pieces. "
            "A longer context keeps them whole."
        )
    return "\n".join(lines)


def describe_shards(folder: RunFolder, tally: DocumentCounts) -> str:
    """Return a line on the shards' sizes, and print warnings of settings that don't suit the corpus."""
    config, sizes = folder.manifest.config, sorted(shard.tokens for shard in folder.manifest.shards)
    target, buckets = config.training.tokens_per_path, data_status(folder).buckets
    epochs = max(target * each.share / each.tokens for each in buckets if each.tokens)
    if config.tree:
        epochs = most_epochs(config, [shard.tokens for shard in folder.manifest.shards], config.tree.shares)
    if epochs > MANY_EPOCHS and not config.data.allow_local:
        remedy = "Add data, or lower training.tokens_per_path" + (
            " or curriculum.weights" if config.curriculum.weights else ""
        )
        _warn(f"a path will see its data {epochs:,.0f} times, so it may learn it by heart. {remedy}.")
    if (cut := tally.tokens_cut / (tally.tokens_cut + sum(sizes) / config.router.overlap)) > MOST_CUT:
        _warn(f'{cut:.0%} of the tokens are left out. Lower data.least_bucket, or set data.packing="chunks".')
    if (longest := max(each.length for each in buckets if each.share)) < config.model.context:
        _warn(f"no training sequence has over {longest:,} tokens, but `eval` uses windows of {config.model.context:,}.")
    unprobed = sum(shard.probe.size < probe_layout(config).size_of(SAMPLES[0]) for shard in folder.manifest.shards)
    if unprobed and config.swarm.screening:
        _warn(
            f"{unprobed:,} of the paths have too little held-out text for the loss probe, so changes from "
            "them are only clipped. Add data, or raise data.held_out_documents."
        )
    trains = f"The run trains on {target:,}" if config.tree else f"Each path trains on {target:,}"
    return f"Shards have {sizes[0]:,} to {sizes[-1]:,} tokens. {trains}."


def describe_exposure(config: Config) -> str:
    """Say who gets the organiser's text and, if volunteers bring their own, how much the run counts on."""
    public = "The text that you gave goes to every volunteer, who can read it and pass it on."
    if not config.data.allow_local:
        return public
    epochs, tokens = config.data.max_epochs or HARMLESS_EPOCHS, config.training.tokens_per_path
    return (
        f"{public} Volunteers' own text, from `join --data`, stays with them. No text is read more than {epochs:g} "
        f"times, so each path needs {tokens / epochs:,.0f} tokens in all, or the run stops short. To fit it to the "
        "text that you expect, set training.tokens_per_path, now or with `amend`."
    )


def render_data(status: DataStatus) -> RenderableType:
    """Return the tables of buckets and shards for `status`."""
    parts: list[RenderableType] = []
    if any(each.tokens for each in status.buckets):
        table = table_of_figures("Path", "Bucket", "Sequences", "Tokens", "Batch", "Share of steps")
        for path, buckets in groupby(status.buckets, lambda each: each.path):
            for number, each in enumerate(buckets):
                counts = (each.length, each.sequences, each.tokens, each.batch_size)
                table.add_row("" if number else path, *(f"{count:,}" for count in counts), f"{each.share:.1%}")
        parts += ["", table]
    if status.shards:
        table = table_of_figures("Shard", "State", "Documents", "Tokens", "MB")
        table.add_column("Made by", overflow="fold")
        for shard in status.shards:
            table.add_row(*map(Text, _cells(shard)))
        parts += ["", table]
    if not status.prepared:
        parts += ["", Text(_next_step(status.shards))]
    return Group(*parts)


def _cells(shard: ShardStatus) -> list[str]:
    sizes = [f"{shard.documents:,}", f"{shard.tokens:,}", f"{shard.bytes / 1e6:,.1f}"]
    return [str(shard.id), shard.state, *sizes, plain(f"{shard.job} on {shard.host}") if shard.job else ""]


def _next_step(shards: list[ShardStatus]) -> str:
    if not shards:
        return "All shards are missing. `dipaco-peer prepare` makes them."
    states = {
        state: [each.id for each in shards if each.state == state] for state in ("finished", "running", "missing")
    }
    if len(states["finished"]) == len(shards):
        return (
            "All shards are finished. `train`, `bootstrap` or `publish` signs their index, and so fixes the run's id."
        )
    return " ".join(f"Shards {state}: {as_ranges(numbers)}." for state, numbers in states.items() if numbers)


def table_of_figures(first: str, *others: str) -> Table:
    table = Table(first, box=None, pad_edge=False, header_style="dim")
    for name in others:
        table.add_column(name, justify="right")
    return table


def _warn(text: str) -> None:
    stderr.print(f"warning: {text}")
