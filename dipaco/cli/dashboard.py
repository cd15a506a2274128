"""Draws a `Status`. Text from peers is never read as markup."""

import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from dipaco.peer.credit import Credit
from dipaco.peer.status import ModuleStatus, PathStatus, PeerStatus, Status
from dipaco.run.keys import short

stdout = Console(markup=False, highlight=False, emoji=False)
PLAIN_FRAME_SECONDS = 15
_LINES_BESIDE_ROWS = 9
_NOTES_ON_SCREEN = 4
_BAR_WIDTH = 16
_CURVE_WIDTH = 20


@contextmanager
def showing_dashboard() -> Iterator[Callable[[Status], None]]:
    """Redraws in place on a terminal. Elsewhere it prints a frame now and then, and when the run completes."""
    if stdout.is_terminal:
        with Live(console=stdout, auto_refresh=False) as live:
            yield lambda status: live.update(render(status, stdout.height), refresh=True)
        return
    last_at, was_complete = -float("inf"), False

    def show(status: Status) -> None:
        nonlocal last_at, was_complete
        if time.monotonic() > last_at + PLAIN_FRAME_SECONDS or status.complete != was_complete:
            last_at, was_complete = time.monotonic(), status.complete
            stdout.print(render(status), "")

    yield show


def render(status: Status, height: int | None = None) -> RenderableType:
    """With a height, long tables are cut to fit it."""
    peers = sorted(status.peers, key=lambda peer: (not peer.online, -peer.tokens_merged))
    tables = [
        (["Path", "Progress", ">Tokens", ">Trainers", ">Loss", ""], [_path(each, status) for each in status.paths]),
        (["Module", ">Round", "Digest", ">Holders", ""], [_module(each) for each in status.modules]),
        (["Peer", "Path", ">Merged", ">Tok/s", "Doing"], [_peer(each) for each in peers]),
    ]
    notes = [*status.single_copies, *(f"{short(peer.id)}: {text}" for peer in peers for text in reversed(peer.notices))]
    if height is not None and len(notes) > _NOTES_ON_SCREEN:
        notes[_NOTES_ON_SCREEN - 1 :] = [
            f"and {len(notes) - _NOTES_ON_SCREEN + 1:,} more notices; `status` has them all"
        ]
    room = None if height is None else height - _LINES_BESIDE_ROWS - len(status.alarms) - len(notes)
    limits = _share_out([len(rows) for _, rows in tables], room)
    parts: list[RenderableType] = [_headline(status), *(Text(alarm, "bold red") for alarm in status.alarms)]
    parts += [Text(note, "yellow", no_wrap=height is not None, overflow="ellipsis") for note in notes]
    for (columns, rows), limit in zip(tables, limits, strict=True):
        parts += ["", _table(columns, rows, limit)] if rows else []
    return Group(*parts)


def render_credit(credit: Sequence[Credit], revoked: Container[str]) -> RenderableType:
    """Anyone may choose any name, so the owner's key stands beside it."""
    rows = []
    for each in credit:
        shared = list(each.keys) != [each.owner]
        rows.append(
            [short(each.owner), f"{each.tokens:,}", " ".join(["(revoked)"] * (each.owner in revoked) + [each.name])]
        )
        rows += [
            [f"  {short(key)}", f"{tokens:,}", "(revoked)" * (key in revoked)]
            for key, tokens in each.keys.items()
            if shared
        ]
    return _table(["Owner", ">Tokens merged", "Name"], rows, len(rows))


def describe_progress(status: Status) -> str:
    done = sum(min(path.tokens_merged, status.tokens_per_path) for path in status.paths)
    share = done * 100 // (status.tokens_per_path * len(status.paths))
    return "complete" if status.complete else f"{share}% trained"


def _headline(status: Status) -> Text:
    facts = [describe_progress(status), *([] if status.state == "running" else [f"{status.state} by its organiser"])]
    for split in status.splits[:1] if not status.complete else ():
        facts += [f"{split.paths:,} paths from {split.tokens_per_path / status.tokens_per_path:.0%}"]
    facts += [f"milestone {status.milestones}"] if status.milestones and not status.complete else []
    facts += [] if status.loss is None else [f"loss {status.loss:.3f}"]
    if online := sum(peer.online for peer in status.peers):
        facts += [f"{online} online", f"files with one copy: {status.single_copy}"]
    facts += [f"mirrors: {len(status.mirrors)}"] if status.mirrors else []
    return Text.assemble((f"Run {status.run[:12]}", "bold"), "  ", ", ".join(facts))


def _path(path: PathStatus, status: Status) -> list[str]:
    filled = min(_BAR_WIDTH, path.tokens_merged * _BAR_WIDTH // status.tokens_per_path)
    full, empty = "#." if stdout.options.ascii_only else "█░"
    bar = full * filled + empty * (_BAR_WIDTH - filled)
    loss = f"{path.losses[-1]:.3f}" if path.losses else "-"
    return [path.name, bar, f"{path.tokens_merged:,}", str(len(path.trainers)), loss, _curve(path.losses)]


def _curve(losses: Sequence[float]) -> str:
    losses = losses[-_CURVE_WIDTH:]
    if len(losses) < 2:
        return ""
    low, span = min(losses), max(losses) - min(losses) or 1
    marks = "_.,-~=*^" if stdout.options.ascii_only else "▁▂▃▄▅▆▇█"
    return "".join(marks[round((loss - low) / span * 7)] for loss in losses)


def _module(module: ModuleStatus) -> list[str]:
    agreeing = sum(digest == module.digest for digest in module.holder_digests.values())
    note = "all agree" if agreeing == len(module.holders) else f"{agreeing} at this round"
    return [
        module.name,
        str(module.round),
        module.digest[:12],
        str(len(module.holders)),
        note if module.holders else "",
    ]


def _peer(peer: PeerStatus) -> list[str]:
    doing = "revoked" if peer.revoked else peer.activity if peer.online else "" if peer.shunned_by else "offline"
    notes = [peer.role] * (peer.role != "volunteer") + ["relayed"] * (peer.reach == "relayed")
    notes += [f"shunned by {len(peer.shunned_by)}"] * bool(peer.shunned_by) + [peer.name] * bool(peer.name)
    notes += [f"{peer.tokens_lost:,} tokens lost"] * bool(peer.tokens_lost) + [peer.device] * bool(peer.device)
    speed = f"{peer.tokens_per_second:,}" if peer.tokens_per_second else "-"
    return [
        short(peer.id),
        peer.path or "-",
        f"{peer.tokens_merged:,}",
        speed,
        f"{doing} ({', '.join(notes)})".strip() if notes else doing,
    ]


def _share_out(wanted: list[int], room: int | None) -> list[int]:
    limits = list(wanted)
    while room is not None and sum(limits) > room and max(limits) > 2:
        limits[limits.index(max(limits))] -= 1
    return limits


def _table(columns: list[str], rows: list[list[str]], limit: int) -> Table:
    """A column whose title starts with > is aligned right. Only the last one gives way on a narrow screen."""
    if len(rows) > limit:
        rows = [*rows[: limit - 1], [""] * (len(columns) - 1) + [f"and {len(rows) - limit + 1:,} more"]]
    table = Table(box=None, pad_edge=False, header_style="bold cyan")
    for column in columns[:-1]:
        table.add_column(column.lstrip(">"), justify="right" if column.startswith(">") else "left", no_wrap=True)
    table.add_column(columns[-1])
    for row in rows:
        table.add_row(*(Text(cell, no_wrap=True, overflow="ellipsis") for cell in row))
    return table
