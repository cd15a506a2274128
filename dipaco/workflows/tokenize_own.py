"""The child process of `join --data`, which alone runs the organiser's tokenizer, chat template and router.

It reads a `TokenizeRequest`, prints a `TokenizeReport` after each batch, and leaves token files and a `Tokenized`.
"""

import hashlib
import heapq
import json
import os
import resource
import sys
import threading
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from urllib.parse import unquote_to_bytes

from dipaco.data.conversation import Conversation
from dipaco.data.own_text import MAX_NOTES, SKETCH_SIZE, Tokenized, TokenizeReport, TokenizeRequest, open_own
from dipaco.data.packing import Packer, files_by_path
from dipaco.data.sources import LeftOut
from dipaco.data.survey import DocumentCounts
from dipaco.data.tokenizer import Tokenizer, Tokens, in_batches, refuse_if_lossy
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError, explain, plain
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import ShardIndex
from dipaco.run.phase import Phase
from dipaco.run.store import Store

BATCH_CHARACTERS = 100_000
MOST_TOKENS_PER_BYTE = 2
MOST_ADDED_TOKENS = 1024  # to a document, as by a template
MOST_ADDED_TO_A_TURN = 32
TURNS_PER_TOOL = 16  # for its schema
_NETWORK_EVENTS = ("socket.connect", "socket.bind", "socket.send", "socket.getaddrinfo", "socket.gethostby")
_WITHOUT_DATA = "Join without --data, and tell the run's organiser."


def main() -> None:
    request = TokenizeRequest.parse(sys.stdin.buffer.readline())
    confine(request.memory_bytes)
    threading.Thread(target=_die_with_the_node, daemon=True).start()
    try:
        tokenized = tokenize(request, _report)
        (_path(request.out) / "tokenized.json").write_bytes(tokenized.encode())
    except (DipacoError, OSError) as error:
        _report(TokenizeReport(error=explain(error)))
        os._exit(1)
    os._exit(0)


def confine(memory_bytes: int) -> None:
    """Limit this process's memory, keep the text out of core dumps, and have Python refuse any use of the network."""
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    limit = memory_bytes if hard == resource.RLIM_INFINITY else min(memory_bytes, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def refuse_network(event: str, _: object) -> None:
        if event.startswith(_NETWORK_EVENTS):
            raise PermissionError("this process may not use the network")

    sys.addaudithook(refuse_network)


def tokenize(request: TokenizeRequest, report: Callable[[TokenizeReport], None]) -> Tokenized:
    """Tokenize, route and pack the sources, as `prepare` does a run's corpus."""
    folder = RunFolder.open(_path(request.run_folder))
    folder = folder.in_phase(Phase(folder.policy, revision=request.revision))
    config, out = folder.config, _path(request.out)
    given = open_own([str(_path(name)) for name in request.sources], request.settings, config)
    tokenizer, route = _open_tokenizer(folder), _router_of(folder)
    survey, packer = given.survey(tokenizer), Packer(Store(out / "blobs"), out, config, tokenizer.end_of_document)
    out.mkdir(parents=True, exist_ok=True)
    counts, sketch, stored, left_out = [0] * config.model.path_count, list[int](), 0, DocumentCounts()
    for number, texts in enumerate(in_batches(survey, BATCH_CHARACTERS)):
        if not number:
            refuse_if_lossy(tokenizer, texts, "It was made for other text, so this run can't learn from yours.")
        if survey.conversations and not config.is_chat:
            raise DipacoError(
                "--data has conversations, but this run trains on plain text. Leave them out, or ask the organiser for "
                "a run with data.packing=conversations."
            )
        documents = _encode(tokenizer, texts, config, left_out)
        paths = route(documents)
        copies = [document for document, its in zip(documents, paths, strict=True) for _ in its]
        stored += (sum(packer.add(copies, list(chain(*paths)))) + len(copies)) * config.token_bytes
        if stored > request.disk_bytes:
            raise DipacoError(
                f"The token files of --data need over {request.disk_bytes / 1e9:,.2f} GB, which is what --max-disk-gb "
                "leaves. Raise that, lower --keep-gb, or give --set data.max_tokens=N."
            )
        for path in chain(*paths):
            counts[path] += 1
        sketch = heapq.nsmallest(SKETCH_SIZE, {*sketch, *map(_hash, documents)})
        report(TokenizeReport(documents=survey.tally.kept))
    survey.tally.kept -= left_out.read
    return Tokenized(
        index=ShardIndex(paths=files_by_path(packer.finish(), len(counts))),
        documents=tuple(counts),
        sketch=tuple(sketch),
        notes=(*_in_words(survey.tally + left_out), *given.sources.notes)[:MAX_NOTES],
    )


def _open_tokenizer(folder: RunFolder) -> Tokenizer:
    manifest = folder.manifest
    content = folder.store.get(manifest.tokenizer)
    try:
        return Tokenizer(content, manifest.end_of_document, manifest.markers)
    except Exception as error:  # `tokenizers` raises the bare class
        raise DipacoError(f"The run's tokenizer can't be read: {plain(str(error))}. {_WITHOUT_DATA}") from None


def _router_of(folder: RunFolder) -> Callable[[Sequence[Tokens]], list[list[int]]]:
    if folder.config.model.path_count == 1:
        return lambda documents: [[0] for _ in documents]
    import torch  # it takes seconds, and one path needs no router

    from dipaco.workflows.load_model import open_dispatcher

    return open_dispatcher(folder, torch.device("cpu")).training_paths


def _bytes_in(text: str) -> int:
    """Count all that a template may write. A conversation's string lacks its reasoning and its tools."""
    whole = json.dumps([text.turns, text.tools], ensure_ascii=False) if isinstance(text, Conversation) else text
    return len(whole.encode())


def _encode(tokenizer: Tokenizer, texts: Sequence[str], config: Config, tally: DocumentCounts) -> list[Tokens]:
    """Tokenize, and leave out what comes back blown up: a tokenizer could repeat a secret until the weights show it."""
    documents = []
    for text, tokens in zip(texts, tokenizer.encode(texts), strict=True):
        turns = len(text.turns) + len(text.tools) * TURNS_PER_TOOL if isinstance(text, Conversation) else 0
        if len(tokens) > MOST_TOKENS_PER_BYTE * _bytes_in(text) + MOST_ADDED_TOKENS + MOST_ADDED_TO_A_TURN * turns:
            tally.leave_out(LeftOut("get far more tokens than they have bytes, so distrust the run's tokenizer", ""))
        elif isinstance(text, Conversation) and not len(tokens):
            tally.leave_out(tokenizer.refused(text))
        elif len(tokens) < config.least_document:
            tally.leave_out(LeftOut(f"have fewer than {config.least_document:,} tokens, the least bucket", ""))
        else:
            documents.append(tokens)
    return documents


def _hash(document: Tokens) -> int:
    return int.from_bytes(hashlib.sha256(document.tobytes()).digest()[:7])


def _in_words(tally: DocumentCounts) -> list[str]:
    lines = [f"Read {tally.read:,} documents of yours, and kept {tally.kept:,}."]
    for reason, count in tally.left_out.items():
        lines.append(
            f"{count:,} {reason}" + (f" (first: {tally.examples[reason]})." if reason in tally.examples else ".")
        )
    return lines


def _report(report: TokenizeReport) -> None:
    os.write(sys.stdout.fileno(), report.encode() + b"\n")


def _die_with_the_node() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _path(quoted: str) -> Path:
    return Path(os.fsdecode(unquote_to_bytes(quoted)))


if __name__ == "__main__":
    main()
