"""Adds text to a run that is under way, for `amend --data`. The run's own token files stay, and new ones follow them.

The work is done in a draft, DIR/adding, which is never served. It is an unprepared run of the new text alone, so it
resumes as `prepare` does.
"""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch

from dipaco.averaging.probe import SAMPLES
from dipaco.data.additions import ADDITIONS, HASHES, RECORD, TEXT, Addition, AdditionRecord, StoredText, read_additions
from dipaco.data.document_hashes import KnownDocuments, append_hashes
from dipaco.data.given_text import GivenText
from dipaco.data.packing import TokenStream, files_by_path
from dipaco.data.plan import Plan
from dipaco.data.preparation import Preparation, ShardRecord
from dipaco.data.sources import LeftOut
from dipaco.data.splits import HELD_OUT_SHARE, HeldOut, Splits, choose_splits, content_hash, lowest_ranked
from dipaco.data.survey import DocumentCounts, Survey
from dipaco.data.token_files import Stored, decode_probe, encode_probe
from dipaco.data.tokenizer import Tokenizer, refuse_if_lossy, refuse_if_unwritten
from dipaco.routing.scoring import first_scored
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.events import Progress
from dipaco.run.files import UNFINISHED, link_or_copy, move_into_place, sync, write_atomically
from dipaco.run.folder import BLOBS, RunFolder
from dipaco.run.keys import Key
from dipaco.run.manifest import MAX_PROBE_SEQUENCES, MAX_SHARD_FILES, AddedText, Shard, ShardIndex
from dipaco.run.policy import Sharding
from dipaco.run.signed import sign
from dipaco.run.store import Blob, Store
from dipaco.run.token_layout import bucket_tokens
from dipaco.workflows.load_model import SplitName, added_held_out, held_out, open_tokenizer
from dipaco.workflows.prepare import Preparer

DRAFT = "adding"
MAX_DOCUMENTS = 10_000_000  # in one addition, as their hashes are in memory
IN_THE_RUN = LeftOut("are in the run already, or were given twice", "")


@dataclass(frozen=True)
class NewText:
    """A finished draft."""

    draft: RunFolder
    addition: Addition
    before: Sharding
    sharding: Sharding  # of the old text and the new together
    tally: DocumentCounts
    uncut_tokens: int | None  # as in `init`'s plan

    @contextmanager
    def moved_in(self, folder: RunFolder) -> Iterator[None]:
        """Give the run the draft's files, for the block to sign. If it doesn't, the run loses them again."""
        store, draft, revisions = folder.store, self.draft, len(folder.policy.revisions)
        named = draft.manifest.model_copy(update=dict(self.sharding)).common_files()
        index = ShardIndex.parse(draft.store.get(self.sharding.index))
        blobs = [blob for blob in {*named, *index.files()} if draft.store.has(blob) and not store.has(blob)]
        kept = folder.path / ADDITIONS / self.addition.path.name
        try:
            for blob in blobs:
                store.copy_from(draft.store, blob)
            shutil.rmtree(kept, ignore_errors=True)  # left by a command that was killed here
            kept.mkdir(parents=True)
            for file in self.addition.path.iterdir():
                link_or_copy(file, kept / file.name)
            for each in (kept, kept.parent, folder.path):
                sync(each)
            yield
        except DipacoError:
            if len(folder.policy.revisions) == revisions:
                store.remove(blob.id for blob in blobs)
                shutil.rmtree(kept, ignore_errors=True)
                with suppress(OSError):  # it isn't empty if there are others
                    kept.parent.rmdir()
            raise
        shutil.rmtree(draft.path)


def plan_of(folder: RunFolder) -> Plan:
    """Return `init`'s plan. Only that knows all the documents that are held out."""
    if absent := [blob for blob in folder.manifest.common_files() if not folder.store.has(blob)]:
        raise DipacoError(
            f"{folder.path} lacks {len(absent):,} of the run's files. Work in the folder in which its shards were "
            "last changed, or `pull` into this one."
        )
    preparation = Preparation(folder)
    if plan := preparation.plan_holding_out(list(map(content_hash, held_out(folder, "validation")))):
        return plan
    raise DipacoError(
        f"{preparation.path} has no usable plan.json, so the run's held-out documents couldn't be kept out of the new "
        "text. Work in the folder that `init` made, or copy `preparation` from there."
    )


def draft_new_text(
    folder: RunFolder, plan: Plan, given: GivenText, key: Key, device: torch.device, progress: Progress
) -> NewText:
    """Make the files for some text. The caller has locked the folder, which is in its latest phase."""
    earlier, tokenizer = read_additions(folder.path, folder.manifest.added), open_tokenizer(folder)
    addition, splits = _take_in(folder, earlier, survey := given.survey(tokenizer, progress), tokenizer)
    try:
        draft = _open_draft(folder, addition, splits, tokenizer, key)
        only_new = {"run": draft.id, "sources": (), "parts": ()}
        plan = plan.holding_out(earlier).model_copy(update=only_new).with_additions([addition])
        preparer, preparation = Preparer(draft, plan, device, progress), Preparation(draft)
        record = preparation.finished(0, 1) or preparer.prepare([addition.text], 0, 1)
        read = survey.tally
        tally = record.tally + DocumentCounts(0, read.left_out, read.examples)
        if not tally.kept:
            raise _nothing_new(tally)
        sharding = _joined(folder, draft, record, preparer.probe_files(splits.probe))
        return NewText(draft, addition, Sharding.of(folder.manifest), sharding, tally, plan.uncut_tokens)
    except DipacoError:
        shutil.rmtree(folder.path / DRAFT)
        raise


def mixed_probe(old: Stored, new: Stored, share: float) -> Stored:
    """Return probe sequences of which `share` are new, as far as there are enough.

    Honest work helps on the mixture that it was trained on, and may well harm on either part of it.
    """
    in_proportion = min(len(old) / max(1 - share, 1e-9), len(new) / max(share, 1e-9), MAX_PROBE_SEQUENCES)
    total = min(len(old) + len(new), max(int(in_proportion), len(old), SAMPLES[-1]))
    taken = min(len(new), max(round(share * total), total - len(old)))
    random = np.random.default_rng(0)  # some readers take only the first sequences
    rows = [old[random.permutation(len(old))[: total - taken]], new[random.permutation(len(new))[:taken]]]
    return np.concatenate(rows)[random.permutation(total)]


def _take_in(
    folder: RunFolder, earlier: Sequence[Addition], survey: Survey, tokenizer: Tokenizer
) -> tuple[Addition, Splits]:
    """Copy the documents that are new into the draft, and choose those to hold out. A draft of others is deleted."""
    scratch, draft = folder.path / f"{DRAFT}{UNFINISHED}", folder.path / DRAFT
    shutil.rmtree(scratch, ignore_errors=True)  # left by a command that was killed
    scratch.mkdir()
    try:
        known = KnownDocuments([*Preparation(folder).hash_files(), *(each.path / HASHES for each in earlier)])
        text = StoredText.write(scratch / TEXT, _unknown(survey, known))
        if not survey.tally.kept:
            raise _nothing_new(survey.tally)
        if survey.conversations and not folder.config.is_chat:
            raise DipacoError(
                f"The sources have {survey.conversations:,} conversations, and this run's token files can hold only "
                "text. Add text alone, or make a new run with --set data.packing=conversations, which takes both."
            )
        splits = _splits(text, survey.tally.kept, folder.manifest.config)
        refuse_if_lossy(tokenizer, splits.sample, "Add only text like the run's own, or make a new run.")
        refuse_if_unwritten(tokenizer, splits.sample)
        record = AdditionRecord(
            previous=earlier[-1].record.id if earlier else None,
            text=text.fingerprint(),
            documents=survey.tally.kept,
            characters=sum(extent.characters for extent in survey.extents.values()),
            held_out=splits.held_out_hashes(),
            sketches=splits.sketches,
            probes=len(splits.probe),
        )
        if not (draft / record.id).is_dir():
            append_hashes(scratch / HASHES, map(content_hash, text.documents()))
            sync(scratch / HASHES)
            sync(scratch / TEXT)
            write_atomically(scratch / RECORD, record.encode())
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(exist_ok=True)
            move_into_place(scratch, draft / record.id)
        return Addition(draft / record.id, record), splits
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _unknown(survey: Survey, known: KnownDocuments) -> Iterator[str]:
    new = 0
    for document in survey:
        if not known.add(content_hash(document)):
            survey.tally.leave_out(IN_THE_RUN)
        elif (new := new + 1) > MAX_DOCUMENTS:
            raise DipacoError(f"One command can add {MAX_DOCUMENTS:,} documents at most. Add them in parts.")
        else:
            yield document
    survey.tally.kept = new


def _splits(text: StoredText, documents: int, config: Config) -> Splits:
    """Hold out documents as `init` does, or none if they are too few to spare any."""
    if documents * HELD_OUT_SHARE < 1:
        return Splits([], [], [], lowest_ranked(text.documents(), config, documents)[0], (), 0)
    one_path = config.model.model_copy(update={"experts": (1,)})  # no path needs any of the new text
    return choose_splits(text.documents(), config.model_copy(update={"model": one_path}), "the sources")


def _open_draft(folder: RunFolder, addition: Addition, splits: Splits, tokenizer: Tokenizer, key: Key) -> RunFolder:
    """Return the draft as a run. Its id changes with the text and the router, so no stale work is resumed."""
    path = addition.path.parent
    store = Store(path / BLOBS)
    for blob in folder.manifest.common_files():
        store.link_to(folder.store, blob)

    def extended(split: SplitName, texts: list[str]) -> Blob:
        scored = compress(texts, map(first_scored, tokenizer.encode(texts)))  # `eval` refuses a split without any
        return store.put(HeldOut.of((*added_held_out(folder, split), *scored)).encode())

    validation, test = extended("validation", splits.validation), extended("test", splits.test)
    added = AddedText(latest=addition.record.id, validation=validation, test=test)
    return RunFolder(path, sign(key, folder.manifest.model_copy(update={"added": added, "prepared": False})))


def _joined(folder: RunFolder, draft: RunFolder, record: ShardRecord, probes: Iterable[bytes]) -> Sharding:
    """Return the run's shards, each followed by the draft's."""
    manifest, config = folder.manifest, folder.manifest.config
    streams = [
        TokenStream(path=path, length=length, files=files)
        for path, buckets in enumerate(folder.index.paths)
        for length, files in buckets.items()
    ]
    streams += record.streams
    if (count := sum(len(stream.files) for stream in streams)) > MAX_SHARD_FILES:
        raise DipacoError(
            f"The run would have {count:,} token files; the limit is {MAX_SHARD_FILES:,}. Add less text, or first run "
            "`dipaco-peer reshard`, which joins small files."
        )
    by_path, shards = files_by_path(streams, len(manifest.shards)), []
    for old, buckets, documents, probe in zip(manifest.shards, by_path, record.documents, probes, strict=True):
        tokens, rows = sum(bucket_tokens(config, buckets)), decode_probe(folder.store.get(old.probe), config)
        if tokens > old.tokens:
            rows = mixed_probe(rows, decode_probe(probe, config), 1 - old.tokens / tokens)
        mixed = draft.store.put(encode_probe(rows, config))
        shards.append(Shard(documents=old.documents + documents, tokens=tokens, probe=mixed))
    index = draft.store.put(ShardIndex(paths=by_path).encode())
    return Sharding(router=manifest.router, index=index, shards=tuple(shards), added=draft.manifest.added)


def _nothing_new(tally: DocumentCounts) -> DipacoError:
    why = "".join(f"; {count:,} {reason}" for reason, count in tally.left_out.items())
    again = " If the swarm lacks text that you added before, a plain `amend` sends that again."
    return DipacoError(
        f"There is nothing to add: the sources have {tally.read:,} documents{why}. Give other text."
        + again * (IN_THE_RUN.reason in tally.left_out)
    )
