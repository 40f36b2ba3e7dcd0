# The server's settings, the container's command and the four hooks. They run in the data directory.
apiVersion: v1
kind: ConfigMap
metadata:
  name: redis-scripts
data:
  redis.conf: |
    save ""
    repl-diskless-sync-delay 0
    # A replica that falls further behind than this copies everything again.
    repl-backlog-size 16mb
    repl-backlog-ttl 0

  common: |
    set -eu
    umask 077
    here=$(dirname "$0")
    redis() { redis-cli -s "${SOCKET:-redis.sock}" "$@"; }
    await_server() { until [ "$(redis PING 2>/dev/null)" = PONG ]; do sleep 0.02; done; }

    # Redis forgets its offset when it restarts. The file "final" has a position that holds until the next "follow".
    write_final() {
      echo "$1" >final.new
      sync final.new
      mv final.new final
      sync .
    }

  start: |
    #!/bin/sh
    # Runs the server as a replica of a closed port: it is read-only, and no replica can copy from it.
    . "$(dirname "$0")/common"
    : "${REDISCLI_AUTH:?the password in the Secret is empty}"
    password=$(printf %s "$REDISCLI_AUTH" | od -An -v -tx1 | tr -d ' \n' | sed 's/../\\x&/g')
    # With "appendfsync always", a crash loses nothing that this server has acknowledged. "position" relies on it.
    redis-server "$here/redis.conf" - <<END &
    replicaof 127.0.0.1 1
    appendonly yes
    appendfsync always
    unixsocket redis.sock
    user default on ">$password" ~* &* +@all -function|flush
    masterauth "$password"
    END
    server=$!
    stop() {
      # No hook can reach the server once its socket has moved, so the position stays what it is.
      export SOCKET=stopping.sock
      if mv redis.sock $SOCKET && redis -e REPLICAOF 127.0.0.1 1 && final=$("$here/position"); then write_final "$final"; fi
      kill "$server"
      wait
      exit 0
    }
    trap stop TERM INT
    wait "$server"

  position: |
    #!/bin/sh
    . "$(dirname "$0")/common"
    reply=$(printf 'FCALL_RO tenure_epoch 0\nINFO replication keyspace\n' | redis)
    case $reply in
      [0-9]*) epoch=${reply%%[!0-9]*} ;;
      'ERR Function not found'*keys=*) epoch=0 ;;
      'ERR Function not found'*'# Keyspace'*) echo empty; exit ;;
      *) echo "${reply:-Redis does not answer}" | head -n 1 >&2; exit 1 ;;
    esac
    case $reply in *role:master* | *repl_backlog_active:1*)
      offset=${reply#*master_repl_offset:}
      echo "$epoch ${offset%%[!0-9]*}"
      echo "$epoch ${offset%%[!0-9]*}+" >seen || true
      exit
    esac
    # The server has not replicated since it started. If it stopped before a full copy was on disk, it has lost writes.
    for file in appendonlydir/temp-*.incr; do [ ! -e "$file" ] || { echo empty; exit; }; done
    # A "+" means "at least".
    grep -hs "^$epoch " final || grep -hs "^$epoch .*+" seen || echo "$epoch 0+"

  demote: |
    #!/bin/sh
    . "$(dirname "$0")/common"
    await_server
    redis -e REPLICAOF 127.0.0.1 1

  promote: |
    #!/bin/sh
    . "$(dirname "$0")/common"
    position=$("$here/position")
    if [ "$position" != empty ] && [ "$TENURE_TOKEN" -le "${position% *}" ]; then
      echo "the token $TENURE_TOKEN is not above the epoch ${position% *}" >&2
      exit 1
    fi
    # A primary holds all of its own epoch, so after a crash it is ahead of any offset.
    write_final "$TENURE_TOKEN 9007199254740991"
    # The epoch is a function: it is replicated like a key, but FLUSHALL and eviction leave it alone.
    library="#!lua name=tenure\\nredis.register_function{function_name='tenure_epoch', flags={'no-writes'},"
    library="$library callback=function() return '$TENURE_TOKEN' end}"
    # Followers log in as a user that only this tenure's primary has, so they never copy whoever gets its address next.
    hash=$(printf %s "$REDISCLI_AUTH" | sha256sum)
    limit=$(redis -e CONFIG GET maxmemory | tail -n 1)
    # All of this goes in one write, so nothing comes in between. A full server would refuse the function.
    printf '%s\r\n' 'CONFIG SET maxmemory 0' 'REPLICAOF NO ONE' "FUNCTION LOAD REPLACE \"$library\"" \
      "CONFIG SET maxmemory $limit" "ACL SETUSER tenure-$TENURE_TOKEN on #${hash%% *} +psync +replconf +ping" | redis --pipe

  follow: |
    #!/bin/sh
    . "$(dirname "$0")/common"
    await_server
    if [ -e final ]; then rm final; sync .; fi
    printf '%s\r\n' 'REPLICAOF 127.0.0.1 1' "CONFIG SET masteruser tenure-$TENURE_TOKEN" \
      "REPLICAOF $TENURE_LEADER_ADDRESS 6379" | redis --pipe

  ready: |
    #!/bin/sh
    # A replica that has a leader is ready once it has the data.
    . "$(dirname "$0")/common"
    [ "$(redis PING)" = PONG ] && redis INFO replication | grep -qE '^(role:master|master_link_status:up|master_port:1[^0-9])'
