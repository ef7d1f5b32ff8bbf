# For servers scraped as the job `vlnse`. docs/deploy.md lists these.
groups:
  - name: vlnse
    rules:
      - alert: VlnseNoReplicaReady
        expr: absent(vlnse_ready{job="vlnse"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No replica takes episodes. Read the servers' logs.

      - alert: VlnseReplicaDown
        expr: up{job="vlnse"} == 0
        for: 5m # a replica is silent while it loads its bundle
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: VlnseReplicaRestarting
        expr: |
          changes(process_start_time_seconds{job="vlnse"}[30m]) >= 3
            or increase(vlnse_worker_restarts_total{job="vlnse"}[30m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Check its memory limit and its logs."

      - alert: VlnseRuntimeHung
        expr: max_over_time(vlnse_hung{job="vlnse"}[5m]) == 1 # it stays visible after a restart
        labels: { severity: warning }
        annotations:
          summary: "A batch hung on {{ $labels.instance }}. Restart it if it is still not ready."

      - alert: VlnseRuntimeSick
        expr: max_over_time(vlnse_sick{job="vlnse"}[5m]) == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} failed its self-check. Restart it, and check its GPU."

      - alert: VlnseServerErrors
        expr: sum by (cause) (increase(vlnse_errors_total{job="vlnse"}[5m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "Requests failed with {{ $labels.cause }}. Read the servers' logs."

      - alert: VlnseRefusingEpisodes
        expr: |
          sum(rate(vlnse_refusals_total{job="vlnse", cause=~"episodes|memory|queue|share"}[5m]))
            > 0.05 * sum(rate(vlnse_episodes_total{job="vlnse"}[5m]))
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Full replicas are refusing episodes. Add replicas.

      - alert: VlnseNearlyFull
        # New episodes may fill 75% of the memory budget; the rest is kept for replays.
        expr: |
          vlnse_open_episodes{job="vlnse"} > 0.8 * vlnse_max_episodes{job="vlnse"}
            or vlnse_episode_memory_bytes{job="vlnse"} > 0.8 * 0.75 * vlnse_episode_memory_budget_bytes{job="vlnse"}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is over 80% full. Add replicas or memory."

      - alert: VlnseSlowSteps
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(vlnse_step_seconds_bucket{job="vlnse"}[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The p99 step on {{ $labels.instance }} takes over a second. Add replicas or cores."

      - alert: VlnseClientsRejected
        expr: sum by (cause) (rate(vlnse_refusals_total{job="vlnse", cause=~"unauthenticated|forbidden|invalid_input|message_size|bundle_mismatch"}[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Clients keep being refused for {{ $labels.cause }}. Their own errors say more."

      - alert: VlnseReloadFailed
        expr: increase(vlnse_reloads_total{job="vlnse", result="failed"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused a new bundle and still serves the old. Its log says why."

      - alert: VlnseRecordingsLost
        expr: increase(vlnse_recordings_lost_total{job="vlnse"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is losing recordings. Check the disk of its --record folder."

      - alert: VlnseMixedBundles
        expr: count by (model) (count by (model, bundle) (vlnse_bundle_info{job="vlnse"})) > 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Replicas serve different bundles. Finish the rollout.

      - alert: VlnseMembersDisagree
        # What is usual depends on the ensemble, so the last day is the yardstick.
        expr: |
          sum(rate(vlnse_member_disagreement_sum{job="vlnse"}[30m])) / sum(rate(vlnse_member_disagreement_count{job="vlnse"}[30m]))
            > 0.1 + sum(rate(vlnse_member_disagreement_sum{job="vlnse"}[1d])) / sum(rate(vlnse_member_disagreement_count{job="vlnse"}[1d]))
        for: 30m
        labels: { severity: info }
        annotations:
          summary: Members disagree more than usual. Check the robots' cameras and features, and any new bundle.
