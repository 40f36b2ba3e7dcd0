"""ZooKeeper ensembles: those that the operator deploys, and those that it only uses."""

import asyncio
import logging
import re
import ssl
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from kazoo.security import ACL, ANYONE_ID_UNSAFE, Permissions

from tenure.common import clock, tls
from tenure.common.logs import LogOnce
from tenure.controller.ensembles.backends.base import (
    CREDENTIALS_DIRECTORY,
    DATA_DIRECTORY,
    SCRATCH_DIRECTORY,
    EnsembleView,
    Observation,
    service_host,
)
from tenure.controller.ensembles.backends.zookeeper import server
from tenure.controller.ensembles.backends.zookeeper.credentials import external_files, managed_files
from tenure.controller.ensembles.backends.zookeeper.quotas import update_quotas
from tenure.controller.runtime.context import OperatorOptions
from tenure.resources.ensemble import BootstrapStatus, EnsembleSpec
from tenure.store.base import DEFAULT_TIMEOUT, Refused, StoreError, StoreUnavailable, Unknown
from tenure.store.zookeeper.access import DEFAULT_BASE, Access, join_hosts, parse_connect
from tenure.store.zookeeper.connection import ZooKeeperConnection
from tenure.store.zookeeper.store import ZooKeeperStore

log = logging.getLogger(__name__)

MARKER_KEY, MARKER = "@layout", b'{"format":1}'
ASK_TIMEOUT = 2.0
ASK_PERIOD = 2.0  # each poll costs a server a TLS handshake, and polls are most frequent during an election
QUOTA_PERIOD, QUOTA_TIMEOUT = 4.0, 5.0
LEADER, FOLLOWER, LOOKING, UNREACHABLE = "Leader", "Follower", "Looking", "Unreachable"

_RESOURCES = {"requests": {"cpu": "100m", "memory": "192Mi"}, "limits": {"cpu": "2", "memory": "512Mi"}}


class ZooKeeperBackend:
    """Runs ZooKeeper servers and secures their tree, or checks that an external ZooKeeper takes writes."""

    # The servers need over a second to replace a leader that falls silent, which a lease of 2s does not outlast.
    default_lease_ms = 4000
    # Servers and clients find a restarted server only through DNS. CoreDNS caches its old address for up to 30 s, and
    # the JVM for 2 s more. Stopping the next server before then could leave the other two unable to meet.
    min_ready_seconds = 35

    def __init__(self) -> None:
        self._asked: tuple[object, float, dict[str, str]] = None, 0.0, {}
        self._quotas_due = 0.0
        self._log_once = LogOnce(log)

    def default_image(self, options: OperatorOptions) -> str:
        return options.zookeeper_image

    def store_identity(self, spec: EnsembleSpec) -> str:
        return f"external ZooKeeper under {parse_connect(spec.external.connect)[1]}" if spec.external else spec.backend

    def address(self, namespace: str, name: str, spec: EnsembleSpec) -> str:
        if not spec.external:
            return f"zk://{service_host(namespace, name)}:{server.CLIENT_PORT}"
        hosts, base = parse_connect(spec.external.connect)
        return f"zk://{join_hosts(hosts)}{'' if base == DEFAULT_BASE else base}"

    def files(self, view: EnsembleView, identity: str) -> Mapping[str, bytes]:
        if view.spec.external:
            hosts = join_hosts(parse_connect(view.spec.external.connect)[0])
            search = f"{view.namespace}.svc" if identity == tls.OPERATOR else ""
            return external_files(view.external_secret, hosts, search)
        # An empty server may vote for a leader that lacks committed data, so it may start only before the first
        # quorum. With one replica there is no such vote.
        founding = identity == tls.NODE and (view.bootstrap is None or view.spec.replicas == 1)
        return managed_files(view.seed, service_host(view.namespace, view.name), identity, founding=founding)

    def containers(self, view: EnsembleView, options: OperatorOptions) -> Sequence[dict[str, Any]]:
        def probe(pattern: str, period: int, failures: int) -> dict[str, Any]:
            check = {"command": server.probe(pattern)}
            return {"exec": check, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}

        hosts = (view.host(view.pod_name(ordinal)) for ordinal in range(view.spec.replicas))
        peers = [f"{host}:{server.QUORUM_PORT}:{server.ELECTION_PORT}" for host in hosts]
        config = server.settings(peers, CREDENTIALS_DIRECTORY)
        variables = server.environment(
            config, data=DATA_DIRECTORY, credentials=CREDENTIALS_DIRECTORY, run=SCRATCH_DIRECTORY
        )
        node = {
            "name": "zookeeper",
            "command": server.COMMAND,
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "ports": [
                {"name": "client", "containerPort": server.CLIENT_PORT},
                {"name": "quorum", "containerPort": server.QUORUM_PORT},
                {"name": "election", "containerPort": server.ELECTION_PORT},
            ],
            "readinessProbe": probe("^Mode:", 3, 2),
            "livenessProbe": probe(".", 20, 6),  # any answer: a server without a quorum is not helped by a restart
            "resources": _RESOURCES,
        }
        return [node]

    async def observe(self, view: EnsembleView) -> Observation:
        if not isinstance(view.store, ZooKeeperStore):
            raise TypeError("a ZooKeeper ensemble needs a ZooKeeper store")
        if view.spec.external:
            return await _observe_external(view, view.store)
        observation = await _observe_managed(view, view.store, await self._states(view))
        if observation.ready and clock.now() >= self._quotas_due:
            try:
                await view.store.session.run(partial(update_quotas, base=view.store.base), QUOTA_TIMEOUT)
            except StoreError as error:  # the ensemble serves all the same, and the next round goes on from here
                self._log_once.warning(f"cannot update the groups' quotas in {view.namespace}/{view.name}", error)
            self._quotas_due = clock.now() + QUOTA_PERIOD
        return observation

    async def _states(self, view: EnsembleView) -> dict[str, str]:
        """By pod. They are asked again at once if a pod has come, gone or changed its readiness."""
        pods = {name: (pod["metadata"]["uid"], pod["status"].get("conditions")) for name, pod in view.pods.items()}
        if self._asked[0] != pods or clock.now() > self._asked[1] + ASK_PERIOD:
            context = Access.load(view.credentials).ssl_context(view.credentials)
            wanted, host = [*map(view.pod_name, range(view.spec.replicas))], service_host(view.namespace, view.name)
            asking = (ask_state(view.pod_ip(pod), server.CLIENT_PORT, context, host) for pod in wanted)
            states = dict(zip(wanted, await asyncio.gather(*asking), strict=True))
            self._asked = pods, clock.now(), states
        return self._asked[2]


async def _observe_external(view: EnsembleView, store: ZooKeeperStore) -> Observation:
    try:
        await check_writable(store)
    except Refused as error:
        message = f"{error}; check the Secret that external.secretRef names"
        return Observation(ready=False, settled=False, reason="NotAuthorized", message=message)
    except StoreError as error:
        return Observation(ready=False, settled=False, reason="Unreachable", message=str(error))
    return Observation(ready=True, settled=True, reason="Serving", message="the external ZooKeeper takes writes")


async def _observe_managed(view: EnsembleView, store: ZooKeeperStore, nodes: dict[str, str]) -> Observation:
    leader = next((pod for pod, state in nodes.items() if state == LEADER), None)
    absent = [pod for pod, state in nodes.items() if state not in (LEADER, FOLLOWER)]

    ready, record = False, None
    if leader and not view.bootstrap:
        record, reason, message = BootstrapStatus(cluster=view.uid), "Starting", "the first quorum has formed"
    elif leader:
        try:
            await secure(store)
        except StoreError as error:
            reason, message = "Unreachable", str(error)
        else:
            ready, reason = True, "Converging" if absent else "Serving"
            message = f"waiting for {', '.join(absent)}" if absent else "every server serves"
    elif not view.bootstrap:
        reason, message = "Starting", "waiting for the servers to elect their first leader"
    else:
        reason, message = "NoQuorum", "the servers have no leader"
        if [*nodes.values()].count(LOOKING) > len(nodes) // 2:
            message += ". If most of them have lost their volumes, delete the Ensemble and make it again"
    return Observation(
        ready=ready,
        settled=ready and not absent,
        reason=reason,
        message=message,
        leader=leader,
        nodes=nodes,
        record=record,
        replicas=view.spec.replicas,
    )


async def ask_state(address: str | None, port: int, context: ssl.SSLContext | None, name: str | None) -> str:
    if address is None:
        return UNREACHABLE
    try:
        async with asyncio.timeout(ASK_TIMEOUT):
            reader, writer = await asyncio.open_connection(address, port, ssl=context, server_hostname=name)
            try:
                writer.write(b"srvr")
                report = await reader.read()
            finally:
                writer.transport.abort()
    except (ConnectionResetError, BrokenPipeError):
        return LOOKING  # a server with no quorum accepts the connection, and closes it before the handshake
    except OSError:
        return UNREACHABLE
    mode = re.search(rb"^Mode: (leader|follower)", report, re.MULTILINE)
    return mode[1].decode().capitalize() if mode else LOOKING if report else UNREACHABLE


async def check_writable(store: ZooKeeperStore) -> None:
    """Raises StoreError. ZooKeeper accepts any password at login, so this tries it on a key that has an ACL."""
    entry = await store.get(MARKER_KEY)
    outcome = await store.txn({MARKER_KEY: entry.version if entry else None}, {} if entry else {MARKER_KEY: MARKER})
    if isinstance(outcome, Unknown):
        raise StoreUnavailable(outcome.cause)


async def secure(store: ZooKeeperStore) -> None:
    """Replaces a new ensemble's open ACLs. Groups can still create a path for a latch. Raises StoreError."""

    async def restrict(link: ZooKeeperConnection) -> None:
        own = link.access.acl(())
        await _set_acl(link, "/", [*own, ACL(Permissions.READ | Permissions.CREATE, ANYONE_ID_UNSAFE)])
        for path in (store.base, "/zookeeper", "/zookeeper/quota"):
            await _set_acl(link, path, own)

    await check_writable(store)
    await store.session.run(restrict, DEFAULT_TIMEOUT)


async def _set_acl(link: ZooKeeperConnection, path: str, acl: list[ACL]) -> None:
    present, _ = await link.call(lambda client: client.get_acls_async(path))
    if present != acl:
        await link.call(lambda client: client.set_acls_async(path, acl))
