"""Three replicated servers under Tenure, Patroni or Sentinel, as subjects of tests/bench/databases.py.

Each acknowledges a write only once a replica has it too.
"""

import json

from tests.bench.race.peers import IMAGE, Peer
from tests.e2e.support.cluster import run
from tests.e2e.support.kube import UNREACHABLE
from tests.e2e.support.recipes import Recipe
from tests.e2e.support.world import SERVERS_IMAGE
from tests.e2e.support.writers import Database
from tests.support.waiting import wait_for

SYNCHRONOUS = {"synchronous_mode": True, "synchronous_mode_strict": True}
# The least that loop_wait + 2 * retry_timeout <= ttl leaves in whole seconds. Debian 12's Patroni 3.0.2 takes it, and
# current releases raise any ttl to 20.
PATRONI_TUNING = {"ttl": 3, "loop_wait": 1, "retry_timeout": 1}
# Sentinel looks at its servers about every 100 ms, so a shorter limit gains nothing. A split vote is repeated after
# twice the failover's timeout.
SENTINEL_TUNING = ("down-after-milliseconds mymaster 100", "failover-timeout mymaster 2000")
REDIS, SENTINEL = 6379, 26379

_ASK_REDIS = """
import json, sys, redis
port, command, *hosts = sys.argv[1:]
def ask(host):
    client = redis.Redis(host, port, socket_timeout=1, retry=None, decode_responses=True, protocol=2)
    try:
        return client.execute_command(*command.split())
    except redis.RedisError:
        return None
print(json.dumps(list(map(ask, hosts))))
"""


class TenureRecipe:
    """A recipe as users apply it, or with a shorter lease."""

    def __init__(self, world, group, lease=2):
        self.world = world
        self.name = f"Tenure, {'PostgreSQL' if group == 'postgres' else 'Redis'}, lease of {lease} s"
        self._recipe = Recipe(world, group).apply(leaseDuration=f"{lease}s")

    @property
    def database(self):
        return self._recipe.database

    def lead_from(self, node):
        self._recipe.lead_from(node)

    def primary(self):
        return self._recipe.leader().address

    def wait_until_whole(self):
        self._recipe.healthy()

    def switch_over(self):
        old = self._recipe.leader()
        self._recipe.transfer()
        self._recipe.leader(after=old)


class Patroni(Peer):
    """In its Kubernetes mode. The leader writes its Service's Endpoints, which is quicker than moving a label."""

    DEFAULT, TUNED = "Patroni, defaults (ttl 30)", "Patroni, tuned (ttl 3)"
    MEMBERS, ROLE = 3, "master"

    @property
    def database(self):
        return Database("postgresql", self.world.address(self._scope, 5432))

    def primary(self):
        return self._address(self._annotations()["leader"])

    def wait_until_whole(self):
        wait_for(self._followers_wait, f"the replicas of {self.name}", 120, 0.25)

    def switch_over(self):
        """As `patronictl switchover` does it. In synchronous mode only the synchronous standby may take over."""
        old = self._annotations()["leader"]
        self._rest(old, "POST", "switchover", {"leader": old, "candidate": self._standbys()["sync"]}).read()

    def _annotations(self, suffix=""):
        return self._lock("api/v1", "endpoints", suffix)["metadata"]["annotations"]

    def _rest(self, pod, method, path, body=None):
        return self.world.kube.open(method, self.world.kube.path("Pod", f"{pod}:8008/proxy/{path}"), body)

    def _standbys(self):
        """{"sync" or "async": pod}, for those that stream from the leader."""
        standbys = self._rest(self._annotations()["leader"], "GET", "patroni").json().get("replication", [])
        return {each["sync_state"]: each["application_name"] for each in standbys if each["state"] == "streaming"}

    def _followers_wait(self):
        try:
            standbys = self._standbys()
            # Only the standby that Patroni has recorded as synchronous may be promoted.
            return len(standbys) == 2 and self._annotations("-sync")["sync_standby"] == standbys["sync"]
        except (KeyError, *UNREACHABLE):
            return False

    def _service(self):
        return {"ports": [{"name": "postgresql", "port": 5432}]}

    def _pod(self, name):
        config = {
            "name": name,
            "scope": self._scope,
            "kubernetes": {
                "namespace": self.world.namespace,
                "labels": {"app": "peer"},
                "use_endpoints": True,
                "pod_ip": "$(ADDRESS)",
                "ports": self._service()["ports"],
            },
            "restapi": {"listen": "0.0.0.0:8008", "connect_address": "$(ADDRESS):8008"},
            "bootstrap": {"dcs": SYNCHRONOUS | (PATRONI_TUNING if self._tuned else {}), "initdb": ["no-sync"]},
            "postgresql": {
                "listen": "0.0.0.0:5432",
                "connect_address": "$(ADDRESS):5432",
                "data_dir": "/data/postgres",
                "pgpass": "/data/pgpass",
                # Without this, a primary that was cut off does not rejoin.
                "remove_data_directory_on_diverged_timelines": True,
                "parameters": {"unix_socket_directories": "/data"},
                "basebackup": [{"checkpoint": "fast"}, "no-sync"],
                "authentication": {"superuser": {"username": "postgres"}, "replication": {"username": "replicator"}},
                "pg_hba": ["local all all trust", "host all all all trust", "host replication all all trust"],
            },
            "watchdog": {"mode": "off"},
        }
        container = {
            "name": "patroni",
            "image": IMAGE,
            "command": ["sh", "-c", "PATH=`echo /usr/lib/postgresql/*/bin`:$PATH exec patroni"],
            "env": [
                {"name": "ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
                {"name": "PATRONI_CONFIGURATION", "value": json.dumps(config)},
            ],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        }
        volumes, nobody = [{"name": "data", "emptyDir": {}}], {"runAsUser": 65534, "runAsGroup": 65534}
        return {"containers": [container], "volumes": volumes, "securityContext": nobody}


class Sentinel(Peer):
    """A Redis and a Sentinel in each pod. Clients ask the Sentinels for the primary, so no Service is on their way."""

    DEFAULT, TUNED = "Sentinel, defaults (30 s)", "Sentinel, tuned (0.1 s)"
    MEMBERS, ROLE = 3, "master"

    @property
    def database(self):
        return Database("redis", sentinels=[(self._address(pod), SENTINEL) for pod in self._pods])

    def primary(self):
        """The one that most Sentinels name."""
        named = [answer[0] for answer in self._ask(SENTINEL, "SENTINEL get-master-addr-by-name mymaster") if answer]
        return max(named, key=named.count)

    def wait_until_whole(self):
        wait_for(self._followers_wait, f"the replicas of {self.name}", 120, 0.25)

    def switch_over(self):
        old = self.primary()
        assert self._ask(SENTINEL, "SENTINEL failover mymaster", self._pods[:1]) == ["OK"]
        wait_for(lambda: self.primary() != old, "another primary", 60, 0.25)

    def _ask(self, port, command, pods=None):
        """Each pod's answer, or None. It is asked from the node of the last pod, which no fault strikes."""
        node = self.world.pods.now[self._pods[-1]]["spec"]["nodeName"]
        hosts = map(self._address, pods or self._pods)
        return json.loads(
            run(self.world.cluster.command("python", node, "-Ic", _ASK_REDIS, port, command, *hosts)).stdout
        )

    def _role(self, pod):
        return "master" if self.world.pods.now.get(pod, {}).get("status", {}).get("podIP") else None

    def _followers_wait(self):
        if not all(map(self._role, self._pods)):
            return False
        views = [dict(zip(a[::2], a[1::2], strict=True)) for a in self._ask(SENTINEL, "SENTINEL master mymaster") if a]
        known = [(view["flags"], view["num-slaves"], view["num-other-sentinels"]) for view in views]
        roles = [answer for answer in self._ask(REDIS, "ROLE") if answer]
        streaming = [role for role in roles if role[0] == "slave" and role[3] == "connected"]
        return known == [("master", "2", "2")] * 3 and len(streaming) == 2

    def _service(self):
        return {"clusterIP": "None"}

    def _pod(self, name):
        primary = "$(ADDRESS)" if name == self.leader else self._address(self.leader)
        server = ["protected-mode no", "appendonly yes"]
        server += [f"replicaof {primary} {REDIS}"] * (name != self.leader) + [
            "repl-diskless-sync-delay 0"
        ] * self._tuned
        sentinel = [f"monitor mymaster {primary} {REDIS} 2", *(SENTINEL_TUNING if self._tuned else ())]
        files = {"redis": server, "sentinel": [f"sentinel {line}" for line in sentinel]}
        # Both rewrite their file as roles change, so a restarted container keeps the one that it has.
        start = 'test -e "$0" || echo "$SETTINGS" >"$0"; exec redis-server "$0" "$@"'
        containers = [
            {
                "name": program,
                "image": SERVERS_IMAGE,
                "command": ["sh", "-c", start, f"/data/{program}.conf", *["--sentinel"] * (program == "sentinel")],
                "workingDir": "/data",
                "env": [
                    {"name": "ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
                    {"name": "SETTINGS", "value": "\n".join(lines)},
                ],
                "volumeMounts": [{"name": "data", "mountPath": "/data"}],
            }
            for program, lines in files.items()
        ]
        return {"containers": containers, "volumes": [{"name": "data", "emptyDir": {}}]}
