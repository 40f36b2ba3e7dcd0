"""A node's probes and metrics."""

from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from tenure.common import clock, web
from tenure.raft.server.refusals import RefusalCause
from tenure.raft.server.serving import RaftServer

_OUTCOMES = ("lease_read", "quorum_read", "committed", "conflict", "not_leader", "busy", "refused", "unknown")


class _Metrics(Collector):
    """Reads a node's figures at each scrape."""

    def __init__(self, server: RaftServer) -> None:
        self._node, self._service = server.node, server.service

    def collect(self) -> Iterator[Metric]:
        node, service, core = self._node, self._service, self._node.core
        for name, text, value in (
            ("is_leader", "Whether this node leads.", core.serving),
            ("has_leader", "Whether this node knows of a leader.", bool(core.leader)),
            ("ready", "Whether this node is a voter that has caught up.", not node.why_not_ready()),
            ("term", "The present term.", core.ballot.term),
            ("commit_index", "The newest entry known to be committed.", core.commit),
            ("voters", "Voters in the membership.", len(core.voters)),
            ("keys", "Keys in the store.", len(node.machine.items)),
            ("state_bytes", "Size of the store, as its limit counts it.", node.machine.size),
            ("state_limit_bytes", "The limit on the size of the store.", node.machine.limit),
            ("connections", "Open connections of clients.", len(service.sessions)),
            ("watches", "Open watches.", service.watches.count),
            ("disk_wait_seconds", "Age of the oldest unfinished write.", core.log.disk_wait(clock.now())),
        ):
            yield GaugeMetricFamily(f"tenure_raft_{name}", text, float(value))
        yield CounterMetricFamily("tenure_raft_leader_changes", "Leaders seen.", node.leader_changes)
        yield CounterMetricFamily("tenure_raft_bad_handshakes", "Failed handshakes.", service.counts["bad_handshake"])
        yield SummaryMetricFamily(
            "tenure_raft_sync_seconds", "Writes to disk.", node.disk.syncs, node.disk.sync_seconds
        )
        requests = CounterMetricFamily("tenure_raft_requests", "Requests answered.", labels=["outcome"])
        for outcome in _OUTCOMES:
            requests.add_metric([outcome], service.counts[outcome])
        yield requests
        refusals = CounterMetricFamily("tenure_raft_refusals", "Requests and connections refused.", labels=["cause"])
        for cause in RefusalCause:
            refusals.add_metric([cause], service.refusals[cause])
        yield refusals


def handler(server: RaftServer) -> web.Handler:
    registry = CollectorRegistry()
    registry.register(_Metrics(server))
    ProcessCollector(registry=registry)

    async def handle(request: web.Request) -> web.Response:
        if request.method not in ("GET", "HEAD"):
            raise web.HttpError(405, "this port is read-only", {"Allow": "GET, HEAD"})
        match request.path:
            case "/healthz":
                return web.Response(200, b"ok\n")
            case "/readyz":
                cause = server.node.why_not_ready()
                return web.Response(503 if cause else 200, f"{cause or 'ok'}\n".encode())
            case "/metrics":
                return web.Response(200, generate_latest(registry), CONTENT_TYPE_LATEST)
        raise web.HttpError(404, "the paths are /healthz, /readyz and /metrics")

    return handle
