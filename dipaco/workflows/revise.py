"""The organiser's changes to how a run trains: its length, its rates, its splits, its shards, and going back."""

import asyncio
import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dipaco.data.given_text import READING_SETTINGS
from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.monitoring.observer import Observer
from dipaco.peer.credentials import Credentials
from dipaco.run.auto_settings import longer_rounds, usual_epochs
from dipaco.run.auto_shape import LATEST_SHARE
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError, Missing, plain
from dipaco.run.files import UNFINISHED
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import Manifest
from dipaco.run.phase import Phase
from dipaco.run.policy import (
    AMENDABLE,
    MAX_REVISIONS,
    Amendment,
    Revision,
    Rollback,
    RollbackPoint,
    RunState,
    Sharding,
    require_organiser_key,
)
from dipaco.run.presets import overridden, setting_names
from dipaco.run.signed import sign
from dipaco.run.store import Store
from dipaco.storage.locks import changing_logs
from dipaco.storage.logs import load_logs, load_or_set_aside, move_on, save_log
from dipaco.storage.progress import NOT_KEPT, least_progress, paths_due, phase_of
from dipaco.storage.states import States
from dipaco.storage.switching import Logs

LATEST_POSTPONEMENT = 0.9  # of the way to a split; an amendment takes time to spread
SAME_LENGTH = 0.02  # new shards change the count of tokens a little
LAST_SHARE = math.nextafter(1, 0)


@dataclass(frozen=True)
class RunSnapshot:
    """A run's present logs, from its swarm if there is an `observer`, and otherwise from its folder."""

    logs: Logs
    observer: Observer | None = None

    @property
    def phase(self) -> Phase:
        return phase_of(self.logs)

    @property
    def certificates(self) -> dict[str, str | None]:
        """Every known node, with its certificate if it has one."""
        logs, live = self.logs.values(), self.observer.peer_table.live if self.observer else {}
        certificates: dict[str, str | None] = {key: None for log in logs for key in log.tokens_by_key}
        certificates |= {key: certificate.text for log in logs for key, certificate in log.certificates.items()}
        return certificates | {peer: beat.certificate or certificates.get(peer) for peer, beat in live.items()}


def require_amendable(settings: Sequence[str], with_new_shards: bool = False) -> None:
    for name in setting_names(settings):
        if name in AMENDABLE or (with_new_shards and name.startswith("router.")):
            continue
        remedy = f"Make a new run for that. These can: {', '.join(AMENDABLE)}."
        if name.startswith("router."):
            remedy = "Give it to `dipaco-peer reshard`."
        elif name in ("model.experts", "growth.experts"):
            remedy = "To add experts, use `dipaco-peer grow --experts`."
        elif name in READING_SETTINGS:
            remedy = "It says how to read the text that `amend --data` adds, so give it with that."
        raise DipacoError(f"{plain(name)!r} is no setting that can be amended. {remedy}")


def with_settings(folder: RunFolder, snapshot: RunSnapshot, settings: Sequence[str]) -> Config:
    """Return the latest config with these settings changed.

    A split that some nodes may have made can't be put off, or newcomers would never follow them.
    """
    old = folder.policy.manifests[-1].config
    new = overridden(old, settings)
    if "growth.at" not in setting_names(settings):
        is_prevented = old.tree and old.tree.ordered == 1 and old.growth.at[0] >= LATEST_SHARE  # at any length
        return new if is_prevented else _with_splits(new, _no_later(new, old))
    if new.shapes != old.shapes:
        raise DipacoError(f"growth.at is {list(old.growth.at)}, and can't get more or fewer splits. Use `grow`.")
    phase, logs = snapshot.phase, snapshot.logs
    done, past = phase.paths * least_progress(logs), phase.sizes.index(phase.paths)
    for number, (before, after) in enumerate(zip(old.growth.at, new.growth.at, strict=True)):
        if after * new.whole_tokens > before * old.whole_tokens + 1:
            if not snapshot.observer and not any(each.body.lock_step for log in logs.values() for each in log.entries):
                raise DipacoError("Only the swarm knows if that split is past. To put it off, leave out --offline.")
            if number < past or done > LATEST_POSTPONEMENT * before * old.whole_tokens:
                raise DipacoError(f"The split at {before:.0%} is past or about to happen, so it can't be put off.")
    return new


def require_training_left(config: Config, logs: Logs, state: RunState) -> None:
    """Refuse to add text that nobody would train on. Only the organiser's own word extends a complete history."""
    remedies = ["--resume"] * (state == "ended")
    if least_progress(logs) >= config.whole_tokens // (paths := phase_of(logs).paths):
        done = max(paths * least_progress(logs), config.whole_tokens) // config.described_paths
        whose = "all paths together have" if config.tree else "each path has"
        remedies.append(f"--set training.tokens_per_path=N, with more than the {done:,} that {whose} had")
    if remedies:
        raise DipacoError(
            f"The run is complete, so nobody would train on the text. To train on, add {' and '.join(remedies)}."
        )


def length_for_more_text(manifests: Sequence[Manifest], uncut_tokens: int | None, sharding: Sharding) -> list[str]:
    """Return the settings, if any, that keep the passes over the text to which `init` has shortened a run.

    The run never gets more than the `uncut_tokens` that it was meant to have, and a length set since then stays.
    On adapters, much more text gets fewer passes and longer rounds, as it would have at `init`.
    """
    first, latest = manifests[0], manifests[-1]
    if not uncut_tokens:
        return []

    def length_for(tokens: int) -> int:
        fewer = usual_epochs(tokens) / usual_epochs(first.corpus_tokens) if first.base else 1
        return min(uncut_tokens, int(fewer * (first.config.whole_tokens * tokens // first.corpus_tokens)))

    present, longer = (length_for(each.corpus_tokens) for each in (latest, latest.model_copy(update=dict(sharding))))
    if longer <= latest.config.whole_tokens or not math.isclose(
        present, latest.config.whole_tokens, rel_tol=SAME_LENGTH
    ):
        return []
    length = longer // latest.config.described_paths
    settings = {"tokens_per_path": length, **(longer_rounds(latest.config, length) if first.base else {})}
    return [f"training.{name}={value}" for name, value in settings.items()]


def with_more_experts(config: Config, experts: Sequence[int]) -> Config:
    """Return the config with a further split. The run's total of tokens stays, so each path gets fewer."""
    settings = {
        "model.experts": list(experts),
        "growth.experts": [list(shape) for shape in config.shapes],
        "growth.at": [*config.growth.at, LAST_SHARE],
        "training.tokens_per_path": max(config.step_tokens, config.whole_tokens // math.prod(experts)),
    }
    return overridden(config, [f"{name}={value}" for name, value in settings.items()])


def splitting_now(config: Config, old: Config, logs: Logs, paths: int) -> Config:
    """Return the config with every split up to that many paths due at the present progress."""
    phase, due = phase_of(logs), _no_later(config, old)
    if tree := config.tree:
        if paths == phase.paths:
            return _with_splits(config, due)
        config = _with_splits(config, [min(*due, phase.paths * least_progress(logs))])
        growth = config.growth.model_copy(update={"tree": tree.model_copy(update={"ordered": paths})})
        return config.model_copy(update={"growth": growth})
    due += [math.inf] * (len(config.growth.at) - len(due))
    done, later = phase.paths * least_progress(logs), zip(due, config.shapes[1:], strict=True)
    return _with_splits(config, [min(at, done) if phase.paths < math.prod(to) <= paths else at for at, to in later])


async def fetch_milestone(folder: RunFolder, snapshot: RunSnapshot, logs: Logs, number: int) -> None:
    """Fetch a milestone's states, and store them once all are checked. A run must never go back to a lost state."""
    observer, blobs = snapshot.observer, {blob: module for module, log in logs.items() for blob in log.head_blobs()}
    if observer and folder.policy.by_invitation:
        observer.network.certificate = Credentials().certificate(folder, observer.network.id, time.time())
    with tempfile.TemporaryDirectory(UNFINISHED, dir=folder.path) as scratch:
        fetched = folder.in_phase(phase_of(logs))
        try:
            if observer:  # even what the folder has, as that doesn't show that the swarm does
                fetched.store = Store(Path(scratch))
                for blob, module in blobs.items():
                    await Downloads(observer.network, fetched.store).fetch(
                        blob, list(observer.peer_table.holdings(module))
                    )
            for log in logs.values():
                await asyncio.to_thread(States(fetched).at_head, log)
        except (PeerFailed, Missing) as error:
            raise DipacoError(f"Milestone {number} can't be had: {error}. {NOT_KEPT}.") from None
        for blob in blobs if observer else ():
            folder.store.copy_from(fetched.store, blob)


def revise(
    folder: RunFolder,
    snapshot: RunSnapshot,
    config: Config,
    state: RunState | None = None,
    sharding: Sharding | None = None,
    back_to: Logs | None = None,
) -> tuple[Phase, Phase]:
    """Sign and save the next revision. Return the phase before it, and the one that the run goes on in."""
    key, policy, before = require_organiser_key(folder.policy, "amend"), folder.policy, Phase(folder.policy)
    if before.revision >= MAX_REVISIONS:
        raise DipacoError(f"A run may have {MAX_REVISIONS} revisions. Start a new one from an export of this one.")
    if (config, state or before.state) == (before.manifest.config, before.state) and not sharding and not back_to:
        raise DipacoError("That would change nothing, as the run is so already. A plain `amend` sends it again.")
    rollback = None
    if back_to:
        points = {module: RollbackPoint(round=log.round, commit=log.head.commit) for module, log in back_to.items()}
        rollback = Rollback(paths=phase_of(back_to).paths, points=points)
    state, ended_ms = state or before.state, None
    if state == "ended":
        now_ms = time.time_ns() // 1_000_000 if snapshot.observer else None
        ended_ms = before.revisions[-1].ended_ms if before.state == "ended" else now_ms
    revision = Revision(
        number=before.revision + 1, config=config, state=state, sharding=sharding, rollback=rollback, ended_ms=ended_ms
    )
    revisions = _around_unserved_shards(revision, snapshot, before)
    with changing_logs(folder.path):
        folder.amend([sign(key, Amendment(run=folder.id, term=policy.term, revisions=revisions))])
        after = move_on(folder, latest=True)
        for module, log in (back_to or {}).items():
            save_log(after, log, load_or_set_aside(after, module))
        while (paths := paths_due(load_logs(after))) > after.phase.paths:
            after = move_on(after, paths)  # so that the folder shows a split at once
    return before.other(before.revision, snapshot.phase.paths), Phase(policy, phase_of(back_to or snapshot.logs).paths)


def _around_unserved_shards(revision: Revision, snapshot: RunSnapshot, latest: Phase) -> tuple[Revision, ...]:
    """Return the revisions to sign for one change.

    Nodes take a revision only if they can get its shards. So while the swarm is still on older ones, the change is
    signed twice: with those, to take effect now, and then with the latest again.
    """
    used, wanted = snapshot.phase.manifest, latest.manifest
    waiting = snapshot.observer and used.index != wanted.index and used.config.shapes == wanted.config.shapes
    if not waiting or revision.sharding or revision.number == MAX_REVISIONS:
        return (revision,)
    old, new = Sharding.of(used), Sharding.of(wanted)
    config = revision.config.model_copy(update={"router": used.config.router})
    now = revision.model_copy(update={"config": config, "sharding": old})
    return now, revision.model_copy(update={"number": revision.number + 1, "sharding": new, "rollback": None})


def _no_later(new: Config, old: Config) -> list[float]:
    """Return the whole run's tokens at each of the old splits. A shorter run brings them forward."""
    return [share * min(old.whole_tokens, new.whole_tokens) for share in old.growth.at]


def _with_splits(config: Config, tokens: Sequence[float]) -> Config:
    """Return the config with its splits at these tokens of the whole run, and none after a later one."""
    shares = [each / config.whole_tokens for each in tokens]
    shares = [min(LAST_SHARE, *shares[number:]) for number in range(len(shares))]
    if all(map(math.isclose, shares, config.growth.at)):
        return config
    return overridden(config, [f"growth.at={shares}"])
