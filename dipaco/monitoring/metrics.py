"""Serves a node's metrics to Prometheus. They are read at each scrape, and cost nothing in between."""

import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import get_args

from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from dipaco.monitoring.history import held_out_losses, path_rounds_of
from dipaco.monitoring.own_status import OwnStatus
from dipaco.peer.node import Node
from dipaco.peer.supervisor import NodeOptions
from dipaco.run.config import HELD_OUT_WITHIN_ROUNDS
from dipaco.run.errors import DipacoError
from dipaco.run.heartbeat import Reach

logger = logging.getLogger(__name__)


@asynccontextmanager
async def serving_metrics(endpoint: tuple[str, int] | None, options: NodeOptions) -> AsyncIterator[None]:
    if endpoint is None:
        yield
        return

    async def answer(_: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(_NodeCollector(options)), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    (host, port), application = endpoint, web.Application()
    application.router.add_get("/metrics", answer)
    await (runner := web.AppRunner(application, access_log=None, shutdown_timeout=1)).setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, UnicodeError) as error:
            raise DipacoError(f"Metrics can't be served at {host}:{port} ({error}). Give another --metrics.") from None
        logger.info("Metrics are at /metrics on %s, port %s.", host, port)
        yield
    finally:
        await runner.cleanup()


class _NodeCollector(Collector):
    def __init__(self, options: NodeOptions) -> None:
        self._handle, self._caps = options.handle, options.listening.caps

    def collect(self) -> Iterator[Metric]:
        handle, caps = self._handle, self._caps
        yield _counter("sent_bytes", "To peers, with what it relays and without the DHT", caps.upload.passed_bytes)
        yield _counter("received_bytes", "From peers and mirrors, likewise", caps.download.passed_bytes)
        if handle.node is None:
            return
        own = OwnStatus.of(handle.node)
        yield _labelled_gauge(
            "reach", "1 for how others reach it", "way", {way: way == own.reach for way in get_args(Reach)}
        )
        yield _gauge("peers_in_sight", "Live nodes that it knows of", own.peers_in_sight)
        yield _gauge("downloads", "Files that it is fetching", len(own.downloads))
        yield _gauge("notices", "Its recent troubles, which `status` shows", len(own.notices))
        yield _gauge("path_target_tokens", "The length of the run, for each path", own.tokens_per_path)
        yield _labelled_gauge("path_merged_tokens", "As far as it has heard", "path", own.path_tokens)
        yield _labelled_gauge("module_round", "Of each module that it holds", "module", own.rounds)
        yield from _path_losses(handle.node)
        if health := handle.node.health.latest:
            yield _gauge("diverged", "1 while held-out loss is clearly worse than at a milestone", health.diverged)
        if own.role == "volunteer":
            yield _gauge("tokens_per_second", "Its own training speed", own.tokens_per_second)
            yield _counter("trained_tokens", "By this volunteer", handle.stats.tokens_trained)
            yield _counter("contributions", "That it has signed", own.contributions_sent)
            yield _gauge("merged_contributions", "Of those; a switch of branch can lower it", own.contributions_merged)
            yield _gauge("merged_tokens", "Of its own, since it started", own.tokens_merged)
            yield _gauge("lost_tokens", "Of its own, that were dropped or undone", own.tokens_lost)
            if handle.stats.losses and not handle.stats.private:
                yield _gauge("step_loss", "Of a recent step of its own", handle.stats.losses[-1])


def _path_losses(node: Node) -> Iterator[Metric]:
    logs = [log for log in node.replicas.logs if log.rules.slot == 0]
    recent = (log.entries[at] for log in logs for at in range(len(log.entries))[-HELD_OUT_WITHIN_ROUNDS:])
    path_rounds = sorted(
        (path_round for entry in recent for path_round in path_rounds_of(entry)), key=lambda each: each.time_ms
    )
    paths = node.context.folder.topology.paths
    losses = {paths[each.path].name: each.loss for each in path_rounds if each.loss is not None}
    yield _labelled_gauge(
        "path_loss", "Training loss in its latest round, if the node holds its first module", "path", losses
    )
    held_out = {paths[path].name: loss for path, loss in held_out_losses(path_rounds).items()}
    yield _labelled_gauge("path_held_out_loss", "As its trainers last measured it, likewise", "path", held_out)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"dipaco_{name}", meaning, value)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"dipaco_{name}", meaning, value)


def _labelled_gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    """Return a gauge with one labelled value for each key."""
    family = GaugeMetricFamily(f"dipaco_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
