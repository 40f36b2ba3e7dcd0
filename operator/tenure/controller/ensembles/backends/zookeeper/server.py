"""How a managed ZooKeeper server is configured and started, in the official image or on Debian's package."""

from collections.abc import Sequence

CLIENT_PORT = 2281  # mutual TLS
LOCAL_PORT = 2181  # on loopback only, for the probes and zkCli.sh
QUORUM_PORT = 2888
ELECTION_PORT = 3888

# Keys of the servers' Secret.
SERVER_PAIR_FILE = "zookeeper-server.pem"
SERVER_CERT_FILE = "zookeeper-server.crt"
CLIENT_CERT_FILE = "zookeeper-client.crt"
SUPERUSER_FILE = "zookeeper-superuser"
FOUNDING_FILE = "zookeeper-founding"  # "yes" while a server with no data may vote

# The script that starts a server. Kubernetes rewrites "$$" in a command, so the script must not use it.
# - The official image's entry point would write its own configuration, so it is not used. Its JRE is on the PATH.
# - Debian's jar does not name all that it needs for TLS and for logging, so the class path adds those.
# - DNS answers are cached briefly: pods change address, but each vote waits for a look-up of a server that is down.
# - ZooKeeper's autopurge runs once an hour at most, which lets a busy log fill the volume. So its purge tool runs
#   after each new snapshot, and before the start if the volume holds a backlog.
START = r"""
set -eu
cd "$RUN_DIR"
classpath=$(printf '/usr/share/java/%s.jar:' zookeeper netty-codec netty-resolver)/usr/share/java/slf4j-simple.jar
for lib in /apache-zookeeper-*-bin/lib; do
  if [ -d "$lib" ]; then classpath="$lib/*"; fi
done
printf '%s\n' "$LOGBACK_CONFIG" > logback.xml
mkdir -p "$DATA_DIR/version-2"

purged=
purge_if_over() {
  local snapshots=("$DATA_DIR"/version-2/snapshot.*)
  if [ "${#snapshots[@]}" -gt "$1" ] && [ "${snapshots[*]}" != "$purged" ]; then
    java -cp "$classpath" $JAVA_FLAGS -Xms8m -Xmx32m \
      org.apache.zookeeper.server.PurgeTxnLog "$DATA_DIR" -n 3 > /dev/null || return 0
    purged="${snapshots[*]}"
  fi
}
purge_if_over 5
server=$BASHPID
while sleep 1 && kill -0 "$server" 2> /dev/null; do purge_if_over 3; done &

id=$(( ${POD_NAME##*-} + 1 ))
echo "$id" > "$DATA_DIR/myid"
rm -f "$DATA_DIR/initialize"
if [ "$(cat "$CREDENTIALS_DIR/zookeeper-founding")" = yes ]; then
  touch "$DATA_DIR/initialize"
  # A server that once started empty without that file has recorded epoch -1, and would now refuse to start.
  if grep -qsx -e -1 "$DATA_DIR/version-2/currentEpoch"; then rm -f "$DATA_DIR"/version-2/{current,accepted}Epoch; fi
fi
printf '%s\n' "$ZOO_CONFIG" "dataDir=$DATA_DIR" \
  "DigestAuthenticationProvider.superDigest=$(cat "$CREDENTIALS_DIR/zookeeper-superuser")" > zoo.cfg
printf '%s\n' networkaddress.cache.ttl=2 networkaddress.cache.negative.ttl=1 > java.security
exec java -cp "$classpath" -Djava.security.properties=java.security $JAVA_FLAGS \
  org.apache.zookeeper.server.quorum.QuorumPeerMain zoo.cfg
"""

# On SIGTERM a JVM stands still for 0.3 s with its sockets open, which makes the outage longer for its clients.
# ZooKeeper saves nothing when it exits, so the container kills it at once.
COMMAND = ["bash", "-c", """trap 'kill -KILL $!; exit 0' TERM; bash -c "$0" & wait $!""", START]

# A server logs warnings and its changes of role. At ZooKeeper's default level it would log every probe.
_LOG_LEVELS = {
    "org.apache.zookeeper.server.quorum.QuorumPeer": "info",
    "org.apache.zookeeper.server.quorum.Learner": "info",
    "org.apache.zookeeper.server.NettyServerCnxn": "error",
}
# The official image logs through logback, and Debian's package through slf4j-simple.
_LOGBACK_CONFIG = (
    '<configuration><appender name="console" class="ch.qos.logback.core.ConsoleAppender">'
    "<target>System.err</target><encoder><pattern>%d{yyyy-MM-dd_HH:mm:ss.SSS} [%t] %p %c - %m%n</pattern></encoder>"
    "</appender>"
    + "".join(f'<logger name="{name}" level="{level}"/>' for name, level in _LOG_LEVELS.items())
    + '<root level="warn"><appender-ref ref="console"/></root></configuration>'
)
_LOG = "-Dorg.slf4j.simpleLogger"
JAVA_FLAGS = (
    # A small heap and the quick compiler: a server that has just started must soon be fit to lead.
    "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Xms32m -XX:MaxRAMPercentage=50 -Xss512k -XX:-UsePerfData "
    "-XX:+ExitOnOutOfMemoryError -Dzookeeper.jmx.log4j.disable=true "
    # A TLS handshake holds up every connection of its thread, so connections are spread over many threads.
    "-Dio.netty.eventLoopThreads=16 -Dio.netty.allocator.maxOrder=6 "
    # A server without a quorum hangs up before the TLS handshake, which would take the CPU that its election needs.
    "-Dzookeeper.netty.server.earlyDropSecureConnectionHandshakes=true "
    f"{_LOG}.showDateTime=true {_LOG}.dateTimeFormat=yyyy-MM-dd_HH:mm:ss.SSS {_LOG}.defaultLogLevel=warn "
    "-Dlogback.configurationFile=logback.xml "
) + " ".join(f"{_LOG}.log.{name}={level}" for name, level in _LOG_LEVELS.items())


def probe(pattern: str) -> list[str]:
    """A command that succeeds if the local server's `srvr` report matches. Debian's image has no `nc`."""
    return ["bash", "-c", f"exec 3<>/dev/tcp/127.0.0.1/{LOCAL_PORT} && echo srvr >&3 && grep -q '{pattern}' <&3"]


def settings(peers: Sequence[str], credentials: str) -> dict[str, object]:
    """zoo.cfg. Each peer is `HOST:QUORUM PORT:ELECTION PORT`."""
    stores = {"ssl": CLIENT_CERT_FILE, "ssl.quorum": SERVER_CERT_FILE}
    return {
        # Servers give up on each other after tickTime x syncLimit = 1 s. That is longer than two slow fsyncs of 420 ms,
        # and leaves time to elect another leader within the 2.2 s that a tenure with a 4 s lease can wait.
        "tickTime": 100,
        "syncLimit": 10,
        "initLimit": 50,
        "fastleader.minNotificationInterval": 10,  # a vote is lost on a server that has yet to miss its leader
        "fastleader.maxNotificationInterval": 500,
        "leaderConnectDelayDuringRetryMs": 40,  # the first of five tries comes before the new leader listens
        "leader.maxTimeToWaitForEpoch": 1000,  # else a leader whose follower gave up on it waits out initLimit
        "cnxTimeout": 1000,
        "learner.closeSocketAsync": "true",
        "leader.closeSocketAsync": "true",
        "minSessionTimeout": 1000,
        "maxSessionTimeout": 1_200_000,  # four of the longest lease, for a latch
        # A server that lost its disk must not vote until it has the others' data.
        "db.autocreate": "false",
        "standaloneEnabled": "false",
        "quorumListenOnAllIPs": "true",
        "electionPortBindRetry": 0,  # for ever
        "preAllocSize": 8192,  # KiB
        "snapSizeLimitInKb": 32768,  # a snapshot, and so a purge, follows each 16 to 32 MiB of log
        "maxResponseCacheSize": 0,  # the cache would hold a second copy of 400 values in the heap
        "admin.enableServer": "false",
        "4lw.commands.whitelist": "srvr,mntr",
        "enforceQuota": "true",
        # Beyond this many waiting requests, the servers take one at a time from each connection. The default of 1000
        # would let large writes fill the heap.
        "globalOutstandingLimit": 200,
        "maxClientCnxns": 256,  # from one address
        "clientPortAddress": "127.0.0.1",
        "clientPort": LOCAL_PORT,
        "secureClientPort": CLIENT_PORT,
        "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
        "sslQuorum": "true",
        **{
            f"{prefix}.{name}": value
            for prefix, trusted in stores.items()
            for name, value in {
                "keyStore.location": f"{credentials}/{SERVER_PAIR_FILE}",
                "keyStore.type": "PEM",
                "trustStore.location": f"{credentials}/{trusted}",
                "trustStore.type": "PEM",
                "clientAuth": "need",
                "hostnameVerification": "false",  # each trusts one key, whatever address it comes from
            }.items()
        },
        **{f"server.{number}": peer for number, peer in enumerate(peers, 1)},
    }


def environment(config: dict[str, object], *, data: str, credentials: str, run: str) -> dict[str, str]:
    """What START reads, besides POD_NAME."""
    return {
        "ZOO_CONFIG": "\n".join(f"{name}={value}" for name, value in config.items()),
        "JAVA_FLAGS": JAVA_FLAGS,
        "LOGBACK_CONFIG": _LOGBACK_CONFIG,
        "DATA_DIR": data,
        "CREDENTIALS_DIR": credentials,
        "RUN_DIR": run,
    }
