"""The parts of the dashboard, from a `Status`. The first line of each is its heading."""

from collections import defaultdict
from collections.abc import Container, Sequence

from rich.text import Text

from dipaco.cli.screens.canvas import HEADING, Canvas, TableLines
from dipaco.cli.screens.words import count, describe_progress, duration, figure, plural, tokens_done
from dipaco.monitoring.status import ModuleStatus, PathStatus, PeerStatus, Status
from dipaco.run.keys import short
from dipaco.storage.progress import Credit

PATH_BAR = 12
PATH_CURVE = 16
LEAST_RUN_BAR, LONGEST_RUN_BAR = 8, 60
DEVICE_WIDTH = 20
ROOMY_CELL = 21
_REACH = {"direct": "direct", "relayed": "relayed", "none": "outbound", None: "-"}


def headline(status: Status) -> str:
    facts = [describe_progress(status), *([] if status.state == "running" else [f"{status.state} by its organiser"])]
    facts += [] if status.loss is None else [f"loss {figure(status.loss)}"]
    if online := sum(peer.online for peer in status.peers):
        facts += [f"{online:,} online"]
    for split in status.splits[:1] if not status.complete else ():
        facts += [f"{split.paths:,} paths from {split.tokens_per_path / status.tokens_per_path:.0%}"]
    facts += [f"milestone {status.milestones}"] if status.milestones and not status.complete else []
    facts += [f"files with one copy: {status.single_copy}"] if online and status.single_copy else []
    facts += [f"mirrors: {len(status.mirrors)}"] if status.mirrors else []
    return f"Run {status.run[:12]}  {', '.join(facts)}"


def progress(status: Status, canvas: Canvas) -> Text:
    done, whole = tokens_done(status)
    facts = f" {count(done)} of {count(whole)} tokens"
    if status.tokens_per_second and status.seconds_left is not None:
        facts += f", {count(status.tokens_per_second)} a second, {duration(status.seconds_left)} left"
    bar = canvas.bar(done / whole, max(LEAST_RUN_BAR, min(LONGEST_RUN_BAR, canvas.width - len(facts))))
    line = canvas.line(bar + facts)
    line.stylize("green", 0, len(bar))
    return line


def curves(status: Status, canvas: Canvas, height: int) -> list[Text]:
    losses = [(each.tokens, each.loss) for each in status.curve if each.loss is not None]
    held_out = [(each.tokens, each.held_out_perplexity) for each in status.curve if each.held_out_perplexity]
    left = canvas.half().chart(f"Training loss {figure(status.loss)}", losses, height, "yellow")
    title = f"Held-out perplexity {figure(status.held_out_perplexity, 1)}"
    return canvas.side_by_side(left, canvas.half().chart(title, held_out, height, "magenta"))


def paths(status: Status, canvas: Canvas) -> TableLines:
    rows = [
        [
            path.name,
            canvas.bar(path.tokens_merged / path.target_tokens, PATH_BAR),
            f"{path.tokens_merged:,}",
            f"{len(path.trainers):,}",
            figure(path.losses[-1] if path.losses else None),
            figure(path.held_out_perplexity, 1),
            canvas.sparkline(path.losses[-PATH_CURVE:]),
        ]
        for path in status.paths
    ]
    return canvas.table(["Path", "Progress?", ">Tokens", ">Trainers", ">Loss", ">Held-out", "Recent loss"], rows)


def path_map(status: Status, canvas: Canvas) -> list[Text]:
    """A row for each choice of experts in the levels before the last, and a column for each expert of the last."""
    by_row = defaultdict[str, list[PathStatus]](list)
    for path in sorted(status.paths, key=lambda each: tuple(map(int, each.name.split(",")))):
        by_row[path.name.rpartition(",")[0]].append(path)
    experts, last = len(next(iter(by_row.values()))), status.paths[0].name.count(",")
    labels = {row: f"level0-expert{row}" if last == 1 else f"path {row},*" if last else "" for row in by_row}
    margin = max(map(len, [*labels.values(), f"level{last}:"]))
    roomy = margin + experts * ROOMY_CELL <= canvas.width

    def cell(path: PathStatus) -> str:
        share = min(100, 100 * path.tokens_merged // path.target_tokens)
        return f"{plural(len(path.trainers), 'trainer')}, {share}%" if roomy else str(len(path.trainers) or "-")

    titles = [f"level{last}-expert{expert}" if roomy else str(expert) for expert in range(experts)]
    rows = [
        ("" if roomy else f"level{last}:", titles),
        *((labels[row], list(map(cell, by_row[row]))) for row in by_row),
    ]
    width = max(len(each) for _, cells in rows for each in cells) + 1 + 2 * roomy
    per_line = max(1, (canvas.width - margin) // width)
    lines = [canvas.line("Paths, by their experts" if roomy else "Trainers on each path, by its experts", HEADING)]
    for start in range(0, experts, per_line):
        for label, cells in rows:
            text = label.ljust(margin) + "".join(each.rjust(width) for each in cells[start : start + per_line])
            lines.append(canvas.line(text, "dim" if cells is titles else ""))
    return lines


def modules(status: Status, canvas: Canvas) -> TableLines:
    rows = [
        [
            each.name,
            f"{each.round:,}",
            f"{each.trainers:,}",
            f"{len(each.holders):,}",
            each.digest[:12],
            _agreement(each),
        ]
        for each in status.modules
    ]
    return canvas.table(["Module", ">Round", ">Trainers", ">Holders", "Digest?", ""], rows)


def _agreement(module: ModuleStatus) -> str:
    agreeing = sum(digest == module.digest for digest in module.holder_digests.values())
    return "" if not module.holders else "all agree" if agreeing == len(module.holders) else f"{agreeing} at this round"


def peers(status: Status, canvas: Canvas) -> TableLines:
    rows = [
        [
            short(peer.id),
            peer.path or "-",
            _device(peer),
            count(peer.tokens_per_second) if peer.tokens_per_second else "-",
            _REACH[peer.reach if peer.online else None],
            count(peer.tokens_merged),
            f"{figure(peer.upload_mbit, 1)}/{figure(peer.download_mbit, 1)}" if peer.online else "-",
            _doing(peer),
        ]
        for peer in _by_tokens_merged(status)
    ]
    titles = ["Peer", "Path", "Device", ">Tok/s", "Reach", ">Merged?", ">Mbit up/down?", "Doing"]
    return canvas.table(titles, rows)


def _by_tokens_merged(status: Status) -> list[PeerStatus]:
    return sorted(status.peers, key=lambda peer: (not peer.online, -peer.tokens_merged))


def _device(peer: PeerStatus) -> str:
    name = peer.device.removeprefix("NVIDIA ").removeprefix("GeForce ") or (peer.role != "volunteer" and peer.role)
    return Canvas(DEVICE_WIDTH, ascii_only=True).line(name or "-").plain


def _doing(peer: PeerStatus) -> str:
    doing = "revoked" if peer.revoked else peer.activity if peer.online else "" if peer.shunned_by else "offline"
    notes = [f"shunned by {len(peer.shunned_by)}"] * bool(peer.shunned_by)
    notes += [f"{peer.tokens_lost:,} tokens lost"] * bool(peer.tokens_lost)
    return "; ".join(filter(None, [*notes, doing])) + f" ({peer.name})" * bool(peer.name)


def bandwidth(status: Status) -> str:
    online = [peer for peer in status.peers if peer.online]
    sent, most = sum(peer.upload_mbit for peer in online), max((peer.upload_mbit for peer in online), default=0)
    relayed = sum(peer.reach == "relayed" for peer in online)
    return (
        f"{plural(len(online), 'node')}, {relayed:,} relayed. Upload: {figure(sent, 1)} Mbit/s in all, "
        f"{figure(most, 1)} from the busiest"
    )


def credit(table: Sequence[Credit], revoked: Container[str], canvas: Canvas, with_keys: bool = True) -> TableLines:
    """Return the credit table. Anyone may choose any name, so the owner's key stands beside it."""
    rows, whole = [], sum(each.tokens for each in table) or 1

    def row(rank: str, key: str, tokens: int, name: str) -> list[str]:
        shown = short(key) if rank else f"  {short(key)}"
        return [rank, shown, f"{tokens:,}", f"{tokens / whole:.1%}", "(revoked) " * (key in revoked) + name]

    for rank, each in enumerate(table, 1):
        rows.append(row(f"{rank:,}", each.owner, each.tokens, each.name))
        if with_keys and list(each.keys) != [each.owner]:
            rows += [row("", key, tokens, "") for key, tokens in each.keys.items()]
    return canvas.table([">Rank", "Owner", ">Tokens merged", ">Share", "Name"], rows)


def leaderboard(status: Status, canvas: Canvas, with_keys: bool = True) -> TableLines:
    return credit(status.credit, {peer.id for peer in status.peers if peer.revoked}, canvas, with_keys)


def notices(status: Status) -> list[str]:
    own = (f"{short(peer.id)}: {text}" for peer in _by_tokens_merged(status) for text in reversed(peer.notices))
    return [*status.single_copies, *own]
