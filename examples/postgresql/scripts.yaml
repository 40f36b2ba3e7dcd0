# The server's settings, the container's command and the four hooks.
apiVersion: v1
kind: ConfigMap
metadata:
  name: postgres-scripts
data:
  postgresql.conf: |
    listen_addresses = '*'
    # pg_rewind needs this.
    wal_log_hints = on
    # A standby that falls further behind than this is cloned again.
    wal_keep_size = 1GB
    # A primary that steps down waits this long for a standby that has gone silent.
    wal_sender_timeout = 5s
    max_wal_senders = 20
    wal_retrieve_retry_interval = 200ms
    # A failover waits for the standbys' replay, so a read may hold that up only briefly.
    max_standby_streaming_delay = 1s
    max_standby_archive_delay = 1s
    hot_standby_feedback = on

  pg_hba.conf: |
    local all         all          trust
    host  all         all      all scram-sha-256
    host  replication postgres all scram-sha-256

  common: |
    set -eu
    umask 077
    here=$(dirname "$0")
    # Debian keeps the server's programs off the PATH, and wraps the others in a slow Perl script.
    for bin in /usr/lib/postgresql/*/bin; do PATH=$bin:$PATH; done
    # Data is made or copied under another name, so $PGDATA is never half there.
    new=$PGDATA.new

    # A replication connection gets in even when clients have used up max_connections.
    sql_on() {
      conninfo="$1 dbname=postgres replication=database options='-c client_connection_check_interval=1s'"
      shift
      psql -XAtq -F ' ' -v ON_ERROR_STOP=1 -d "$conninfo" "$@"
    }
    sql() { sql_on '' "$@"; }
    await_server() { until pg_isready -q; do sleep 0.02; done; }

    # configure PRIMARY_CONNINFO STANDBY_NAME: where WAL comes from, and whose receipt a commit waits for.
    configure() {
      {
        echo "include_if_exists '$PGDATA/postgresql.conf'"  # what initdb chose, such as the locale's settings
        cat "$here/postgresql.conf"
        printf "\nprimary_conninfo = '%s'\nsynchronous_standby_names = 'ANY 1 (%s)'\n" "$1" "$2"
      } >"$PGHOST/next.$$"
      mv "$PGHOST/next.$$" "$PGHOST/postgresql.conf"
    }

    # stop_server SIGNAL: "start" brings it back as a standby, as soon as no hook holds the lock.
    stop_server() {
      until read -r pid <"$PGDATA/postmaster.pid" && grep -qx postgres "/proc/$pid/comm"; do sleep 0.02; done 2>/dev/null
      touch "$PGHOST/restart"
      kill "-$1" "$pid"
      while kill -0 "$pid" 2>/dev/null; do sleep 0.01; done
    }

    # Keeps the server down until the hook ends or closes descriptor 9.
    lock_data() {
      exec 9>"$PGHOST/lock"
      flock 9
      [ ! -d "$PGDATA" ] || stop_server "$1"
      rm -rf "$new"
      [ ! -d "$PGDATA" ] || mv "$PGDATA" "$new"
      sync "${PGDATA%/*}"
    }

    # Prints "empty", or the epoch, the offset, the epoch's timeline and the database's identifier.
    state() {
      # A copy is of use only once it has replayed enough WAL to accept connections.
      if [ -e "$PGDATA/tenure.inconsistent" ] && pg_isready -q; then rm -f "$PGDATA/tenure.inconsistent"; fi
      if [ ! -d "$PGDATA" ] || [ -e "$PGDATA/tenure.inconsistent" ]; then echo empty; else sql -f "$here/state.sql"; fi
    }

  state.sql: |
    -- A standby acknowledges WAL before it replays it, and the epoch may be in that part.
    DO $$
    DECLARE received pg_lsn := pg_last_wal_receive_lsn(); idle int := 0;
    BEGIN
      WHILE pg_is_in_recovery() AND (pg_last_wal_replay_lsn() >= received) IS NOT TRUE LOOP
        PERFORM pg_stat_clear_snapshot();
        SELECT CASE WHEN count(*) > 0 THEN idle + 1 ELSE 0 END INTO idle FROM pg_stat_activity
          WHERE wait_event IN ('RecoveryRetrieveRetryInterval', 'RecoveryWalStream');
        -- Replay has run out of WAL. What was received can end in half a record, but only at a page's end.
        EXIT WHEN received IS NULL AND idle > 0 OR (received - '0/0') % 8192 = 0 AND idle > 100;
        PERFORM pg_sleep(0.005);
      END LOOP;
    END $$;
    SELECT 0 AS token, 1 AS timeline, to_regclass('tenure.epochs') IS NOT NULL AS promoted \gset
    \if :promoted
      SELECT token, timeline FROM tenure.epochs ORDER BY token DESC LIMIT 1 \gset
    \endif
    SELECT :token, CASE WHEN pg_is_in_recovery() THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())
                        ELSE pg_current_wal_flush_lsn() END - '0/0', :timeline, system_identifier FROM pg_control_system();

  start: |
    #!/bin/sh
    # Runs the server, always as a standby. It ends when the server does, unless a hook asked for a restart.
    . "$(dirname "$0")/common"
    : "${POSTGRES_PASSWORD:?the password in the Secret is empty}"
    printf '%s\n' "$POSTGRES_PASSWORD" | sed 's/[\\:]/\\&/g; s/^/*:*:*:postgres:/; q' >"$PGHOST/pgpass"
    chmod 600 "$PGHOST/pgpass"
    rm -f "$PGHOST/restart" "$PGHOST"/.s.PGSQL.*.lock "$PGDATA/postmaster.pid"
    if [ -e "$PGDATA/tenure.inconsistent" ]; then mv "$PGDATA" "$new"; fi
    configure '' nobody
    server=
    trap '[ -z "$server" ] || kill -INT "$server"; wait; exit 0' TERM INT
    while :; do
      until flock -n "$PGHOST/lock" test -d "$PGDATA"; do sleep 0.1; done
      chmod 700 "$PGDATA"
      touch "$PGDATA/standby.signal"
      postgres -k "$PGHOST" -c "config_file=$PGHOST/postgresql.conf" -c "hba_file=$here/pg_hba.conf" &
      server=$!
      wait "$server" && status=0 || status=$?
      server=
      rm "$PGHOST/restart" 2>/dev/null || exit "$status"
    done

  position: |
    #!/bin/sh
    . "$(dirname "$0")/common"
    state=$(state)
    echo "${state% * *}"

  demote: |
    #!/bin/sh
    . "$(dirname "$0")/common"
    promoted=$(grep -s 'ANY 1 (tenure_' "$PGHOST/postgresql.conf") || true
    configure '' nobody
    [ -d "$PGDATA" ] || exit 0
    if [ -e "$PGDATA/tenure.inconsistent" ] && ! pg_isready -q; then stop_server QUIT; exit; fi
    # Only a restart makes a standby of a primary. A fast shutdown first sends its standbys all of its WAL.
    if [ "$promoted" ] || [ ! -e "$PGDATA/standby.signal" ]; then stop_server INT; await_server; exit; fi
    await_server
    sql -c 'DO $$ BEGIN
      PERFORM pg_reload_conf();
      WHILE EXISTS (SELECT FROM pg_stat_wal_receiver) LOOP PERFORM pg_sleep(0.002); END LOOP;
    END $$'

  promote: |
    #!/bin/sh
    . "$(dirname "$0")/common"
    "$here/demote"
    state=$(state)
    if [ "$state" = empty ]; then
      lock_data QUIT
      rm -rf "$new"
      printf '%s\n' "$POSTGRES_PASSWORD" | initdb -D "$new" -U postgres -E UTF8 -A scram-sha-256 --pwfile /dev/stdin
      # A standby refuses limits lower than those last used, such as initdb's max_connections.
      postgres --single -D "$new" -c "config_file=$PGHOST/postgresql.conf" postgres </dev/null
      mv "$new" "$PGDATA"
      exec 9>&-
      await_server
    elif [ "$TENURE_TOKEN" -le "${state%% *}" ]; then
      echo "the token $TENURE_TOKEN is not above the epoch ${state%% *}" >&2
      exit 1
    fi
    # Two servers can give their new timelines one number. A new timeline's history starts as a copy of its
    # parent's, so this comment lets "follow" tell them apart.
    for history in "$PGDATA/pg_wal/00000001.history" "$PGDATA"/pg_wal/*.history; do
      grep -qsx "# token $TENURE_TOKEN" "$history" || echo "# token $TENURE_TOKEN" >>"$history"
    done
    # Only a standby that has followed in this tenure has this name, so no other can confirm a commit.
    configure '' "tenure_$TENURE_TOKEN"
    sql -v token="$TENURE_TOKEN" <<'END'
    SELECT pg_reload_conf(), pg_promote(wait => false) \gset
    DO $$ BEGIN WHILE pg_is_in_recovery() LOOP PERFORM pg_sleep(0.002); END LOOP; END $$;
    -- The standbys follow only after this commit, so it must not wait for them.
    SET synchronous_commit = local;
    SET client_min_messages = warning;
    BEGIN;
    CREATE SCHEMA IF NOT EXISTS tenure;
    CREATE TABLE IF NOT EXISTS tenure.epochs (token bigint PRIMARY KEY, timeline int NOT NULL);
    INSERT INTO tenure.epochs VALUES (:'token', ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int);
    COMMIT;
    END

  follow: |
    #!/bin/sh
    . "$(dirname "$0")/common"
    leader="host=$TENURE_LEADER_ADDRESS user=postgres passfile=$PGHOST/pgpass connect_timeout=5"
    "$here/demote"
    state=$(state)
    if [ "$state" = empty ]; then
      way=clone
    else
      read -r _ offset timeline system <<END
    $state
    END
      history=
      for file in "$PGDATA"/pg_wal/*.history; do [ ! -e "$file" ] || history=$file; done
      way=$(sql_on "$leader" -v offset="$offset" -v timeline="$timeline" -v system="$system" \
        -v history="$([ -z "$history" ] || cat "$history")" -f "$here/way.sql")
    fi
    if [ "$way" = foreign ]; then
      echo "$PGDATA holds another database than that of $TENURE_LEADER. If you do not need it, delete this pod's volume" >&2
      exit 1
    fi
    if [ "$way" != stream ]; then
      # Data is given up only for that of this tenure's primary. pg_rewind needs the checkpoint.
      epoch=$(sql_on "$leader" -c CHECKPOINT -c 'SELECT max(token) FROM tenure.epochs WHERE NOT pg_is_in_recovery()')
      [ "$epoch" = "$TENURE_TOKEN" ] || { echo "$TENURE_LEADER is no longer the primary" >&2; exit 1; }
      lock_data INT
      # A rewound server starts from a WAL file that the leader may have removed.
      if [ "$way" = clone ] || ! pg_rewind -D "$new" --source-server "$leader" || { [ -e "$new/backup_label" ] &&
        [ ! -e "$new/pg_wal/$(sed -n 's/^START WAL.*(file \(.*\))/\1/p' "$new/backup_label")" ]; }; then
        way=clone
        rm -rf "$new"
        pg_basebackup -D "$new" -d "$leader" --checkpoint fast
      fi
      touch "$new/tenure.inconsistent"
      sync "$new"
    fi
    configure "$leader application_name=tenure_$TENURE_TOKEN" nobody
    if [ "$way" = stream ]; then sql -c 'SELECT pg_reload_conf()' >/dev/null; else mv "$new" "$PGDATA"; fi
    echo "following $TENURE_LEADER: $way"

  way.sql: |
    -- Runs on the leader, and says how a standby with this history and offset can join it.
    SELECT CASE
      WHEN system_identifier <> :'system' THEN 'foreign'
      WHEN NOT starts_with(history, :'history') OR oldest > right(pg_walfile_name(lsn), 16) COLLATE "C" THEN 'clone'
      WHEN lsn > substring(history FROM '(?n)^' || :'timeline' || '\t(\S+)')::pg_lsn THEN 'rewind'
      ELSE 'stream' END
    FROM pg_control_system(), (SELECT '0/0'::pg_lsn + :'offset'::numeric AS lsn) AS standby,
      pg_read_file('pg_wal/' || left(pg_walfile_name(pg_current_wal_lsn()), 8) || '.history') AS history,
      (SELECT min(right(name, 16) COLLATE "C") AS oldest FROM pg_ls_waldir() WHERE name ~ '^[0-9A-F]{24}$') AS wal;

  probe: |
    #!/bin/sh
    # A standby that has a leader and gets no WAL is not ready. If that lasts, a restart makes it follow anew.
    . "$(dirname "$0")/common"
    stuck=$(sql -c "SELECT current_setting('primary_conninfo') <> ''
      AND NOT EXISTS (SELECT FROM pg_stat_wal_receiver WHERE status = 'streaming')") || stuck=down
    [ "$stuck" = f ] || [ "$stuck $1" = 'down live' ]
