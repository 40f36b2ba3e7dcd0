# Both operator replicas report each group, so `max` takes the word of the one that sees more.
groups:
  - name: tenure
    rules:
      - alert: TenureNoLeader
        expr: >-
          max by (namespace, group, election) (tenure_election_has_leader) == 0
          and on (namespace, group) max by (namespace, group) (tenure_group_members) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.group }} has members but no leader of {{ $labels.election }}."
          description: "`tenure status -n {{ $labels.namespace }} {{ $labels.group }}` says why."
      - alert: TenurePromotionBlocked
        expr: max by (namespace, group) (tenure_group_promotion_blocked) == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Nobody may lead {{ $labels.namespace }}/{{ $labels.group }} without risking acknowledged writes."
          description: "`tenure status -n {{ $labels.namespace }} {{ $labels.group }}` says whose answer is missing."
      - alert: TenureHookFailing
        expr: min by (namespace, group) (tenure_group_failing_hooks) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A hook of {{ $labels.namespace }}/{{ $labels.group }} keeps failing."
          description: "`tenure status -n {{ $labels.namespace }} {{ $labels.group }}` shows its last output."
      - alert: TenureLeaderFlapping
        expr: max by (namespace, group, election) (increase(tenure_election_leader_changes_total[15m])) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.group }} changed its leader over 10 times in 15 minutes."
          description: "`tenure status -n {{ $labels.namespace }} {{ $labels.group }}` lists why each tenure ended."
      - alert: TenureConnectionsTurnedAway
        expr: >-
          sum by (namespace, group) (rate(tenure_agent_connections_total{outcome=~"timed_out|over_limit"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The gates of {{ $labels.namespace }}/{{ $labels.group }} keep turning connections away."
          description: They find no leader in time, or are at their limit.
      - alert: TenureJobFailed
        expr: max by (namespace, group, job_name) (increase(tenure_job_failures_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} of {{ $labels.namespace }}/{{ $labels.group }} failed in the last hour."
          description: "`tenure jobs -n {{ $labels.namespace }} {{ $labels.group }}` lists its results."
      - alert: TenureJobMissed
        expr: max by (namespace, group, job_name) (increase(tenure_job_missed_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} of {{ $labels.namespace }}/{{ $labels.group }} skipped a scheduled time."
          description: It could not start within its startingDeadline.
      - alert: TenureJobBacklogGrowing
        expr: >-
          min by (namespace, group, job_name) (tenure_job_behind_seconds) > 300
          and min by (namespace, group, job_name) (deriv(tenure_job_behind_seconds[30m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} of {{ $labels.namespace }}/{{ $labels.group }} is falling behind."
          description: "`tenure jobs -n {{ $labels.namespace }} {{ $labels.group }}` shows what it waits for."
      - alert: TenureEnsembleDown
        expr: max by (namespace, ensemble) (tenure_ensemble_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Ensemble {{ $labels.namespace }}/{{ $labels.ensemble }} does not serve, so its groups have no leader."
          description: Its Ready condition says why.
      - alert: TenureEnsembleDegraded
        expr: max by (namespace, ensemble) (tenure_ensemble_settled) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Ensemble {{ $labels.namespace }}/{{ $labels.ensemble }} lacks a node or cannot reach its spec."
          description: Its Settled condition says why.
      - alert: TenureStoreAlmostFull
        expr: max by (namespace, ensemble) (tenure_raft_state_bytes / tenure_raft_state_limit_bytes) > 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Ensemble {{ $labels.namespace }}/{{ $labels.ensemble }} is over 70% full."
          description: Delete shared data, or give new groups another ensemble.
      - alert: TenureRequestsRefused
        expr: sum by (namespace, ensemble, cause) (rate(tenure_raft_refusals_total{cause!~"forbidden|invalid"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Ensemble {{ $labels.namespace }}/{{ $labels.ensemble }} keeps refusing requests: {{ $labels.cause }}."
          description: A group is at its quota, or the store at a limit. A node's log names the group.
      - alert: TenureSlowDisk
        expr: rate(tenure_raft_sync_seconds_sum[5m]) / rate(tenure_raft_sync_seconds_count[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} takes over 100 ms to write to its disk."
          description: Every renewal of a lease waits for a majority of disks.
      - alert: TenureOperatorFailing
        expr: sum by (queue) (rate(tenure_operator_reconciles_total{result="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The operator's {{ $labels.queue }} work keeps failing."
          description: Its log names the cause. Certificates may not be renewed meanwhile.
      - alert: TenureOperatorDown
        expr: absent(tenure_operator_missed_events_total)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Tenure operator is running.
          description: Leaders keep leading, but routes do not move and new member pods are refused.
