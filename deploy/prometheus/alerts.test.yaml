# promtool test rules deploy/prometheus/alerts.test.yaml
# A value a minute: `1x4` is five ones, and `0+2x3` is 0 2 4 6. A case without exp_alerts expects silence.
rule_files: [alerts.yaml]
tests:
  # One ready replica is enough; then it turns unready too, recovers, and both vanish.
  - interval: 1m
    input_series:
      - { series: 'vlnse_ready{job="vlnse", instance="a"}', values: 0x15 stale }
      - { series: 'vlnse_ready{job="vlnse", instance="b"}', values: 1x4 0x4 1x5 stale }
    alert_rule_test:
      - { alertname: VlnseNoReplicaReady, eval_time: 4m }
      - { alertname: VlnseNoReplicaReady, eval_time: 5m }
      - alertname: VlnseNoReplicaReady
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "No replica takes episodes. Read the servers' logs." }
      - { alertname: VlnseNoReplicaReady, eval_time: 12m }
      - alertname: VlnseNoReplicaReady
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "No replica takes episodes. Read the servers' logs." }

  # b is away only while it restarts.
  - interval: 1m
    input_series:
      - { series: 'up{job="vlnse", instance="a"}', values: 1 0x10 }
      - { series: 'up{job="vlnse", instance="b"}', values: 1 0x3 1x6 }
    alert_rule_test:
      - { alertname: VlnseReplicaDown, eval_time: 4m }
      - alertname: VlnseReplicaDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, job: vlnse, instance: a }
            exp_annotations: { summary: "a does not answer scrapes." }

  # b restarts once. c stays up, but loses three workers.
  - interval: 1m
    input_series:
      - { series: 'process_start_time_seconds{job="vlnse", instance="a"}', values: 1x4 2x4 3x4 4x10 }
      - { series: 'process_start_time_seconds{job="vlnse", instance="b"}', values: 1x4 2x20 }
      - { series: 'vlnse_worker_restarts_total{job="vlnse", instance="c"}', values: 0x4 1x4 2x4 3x10 }
    alert_rule_test:
      - { alertname: VlnseReplicaRestarting, eval_time: 12m }
      - alertname: VlnseReplicaRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: vlnse, instance: a }
            exp_annotations: { summary: "a keeps restarting. Check its memory limit and its logs." }
          - exp_labels: { severity: warning, job: vlnse, instance: c }
            exp_annotations: { summary: "c keeps restarting. Check its memory limit and its logs." }

  # A hang that lasts a minute is still reported.
  - interval: 1m
    input_series:
      - { series: 'vlnse_hung{job="vlnse", instance="a"}', values: 0x4 1 0x10 }
    alert_rule_test:
      - { alertname: VlnseRuntimeHung, eval_time: 4m }
      - alertname: VlnseRuntimeHung
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, job: vlnse, instance: a }
            exp_annotations: { summary: "A batch hung on a. Restart it if it is still not ready." }
      - { alertname: VlnseRuntimeHung, eval_time: 12m }

  - interval: 1m
    input_series:
      - { series: 'vlnse_sick{job="vlnse", instance="a"}', values: 0x4 1x10 }
    alert_rule_test:
      - { alertname: VlnseRuntimeSick, eval_time: 4m }
      - alertname: VlnseRuntimeSick
        eval_time: 14m
        exp_alerts:
          - exp_labels: { severity: warning, job: vlnse, instance: a }
            exp_annotations: { summary: "a failed its self-check. Restart it, and check its GPU." }

  # One error fires; old ones, and a restart that resets their count, do not.
  - interval: 1m
    input_series:
      - { series: 'vlnse_errors_total{job="vlnse", instance="a", cause="model_failure"}', values: 0x9 1x20 }
      - { series: 'vlnse_errors_total{job="vlnse", instance="a", cause="internal"}', values: 7x4 0x25 }
    alert_rule_test:
      - { alertname: VlnseServerErrors, eval_time: 8m }
      - alertname: VlnseServerErrors
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: critical, cause: model_failure }
            exp_annotations: { summary: "Requests failed with model_failure. Read the servers' logs." }
      - { alertname: VlnseServerErrors, eval_time: 20m }

  # 2 refusals to 100 episodes, and then 20. Those of a drain do not count.
  - interval: 1m
    input_series:
      - { series: 'vlnse_episodes_total{job="vlnse", instance="a", kind="new"}', values: 0+100x40 }
      - { series: 'vlnse_refusals_total{job="vlnse", instance="a", cause="memory"}', values: 0+2x20 60+20x19 }
      - { series: 'vlnse_refusals_total{job="vlnse", instance="a", cause="draining"}', values: 0+50x40 }
    alert_rule_test:
      - { alertname: VlnseRefusingEpisodes, eval_time: 20m }
      - { alertname: VlnseRefusingEpisodes, eval_time: 26m }
      - alertname: VlnseRefusingEpisodes
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "Full replicas are refusing episodes. Add replicas." }

  # a runs out of places and b of memory; c has room.
  - interval: 1m
    input_series:
      - { series: 'vlnse_open_episodes{job="vlnse", instance="a"}', values: 90x15 }
      - { series: 'vlnse_max_episodes{job="vlnse", instance="a"}', values: 100x15 }
      - { series: 'vlnse_episode_memory_bytes{job="vlnse", instance="a"}', values: 10x15 }
      - { series: 'vlnse_episode_memory_budget_bytes{job="vlnse", instance="a"}', values: 100x15 }
      - { series: 'vlnse_open_episodes{job="vlnse", instance="b"}', values: 10x15 }
      - { series: 'vlnse_max_episodes{job="vlnse", instance="b"}', values: 100x15 }
      - { series: 'vlnse_episode_memory_bytes{job="vlnse", instance="b"}', values: 65x15 }
      - { series: 'vlnse_episode_memory_budget_bytes{job="vlnse", instance="b"}', values: 100x15 }
      - { series: 'vlnse_open_episodes{job="vlnse", instance="c"}', values: 75x15 }
      - { series: 'vlnse_max_episodes{job="vlnse", instance="c"}', values: 100x15 }
      - { series: 'vlnse_episode_memory_bytes{job="vlnse", instance="c"}', values: 55x15 }
      - { series: 'vlnse_episode_memory_budget_bytes{job="vlnse", instance="c"}', values: 100x15 }
    alert_rule_test:
      - { alertname: VlnseNearlyFull, eval_time: 5m }
      - alertname: VlnseNearlyFull
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, job: vlnse, instance: a }
            exp_annotations: { summary: "a is over 80% full. Add replicas or memory." }
          - exp_labels: { severity: warning, job: vlnse, instance: b }
            exp_annotations: { summary: "b is over 80% full. Add replicas or memory." }

  # 5% of a's steps are slow, and 0.5% of b's. c is idle.
  - interval: 1m
    input_series:
      - { series: 'vlnse_step_seconds_bucket{job="vlnse", instance="a", le="1.0"}', values: 0+950x30 }
      - { series: 'vlnse_step_seconds_bucket{job="vlnse", instance="a", le="2.5"}', values: 0+1000x30 }
      - { series: 'vlnse_step_seconds_bucket{job="vlnse", instance="a", le="+Inf"}', values: 0+1000x30 }
      - { series: 'vlnse_step_seconds_bucket{job="vlnse", instance="b", le="1.0"}', values: 0+995x30 }
      - { series: 'vlnse_step_seconds_bucket{job="vlnse", instance="b", le="2.5"}', values: 0+1000x30 }
      - { series: 'vlnse_step_seconds_bucket{job="vlnse", instance="b", le="+Inf"}', values: 0+1000x30 }
      - { series: 'vlnse_step_seconds_bucket{job="vlnse", instance="c", le="1.0"}', values: 0+0x30 }
      - { series: 'vlnse_step_seconds_bucket{job="vlnse", instance="c", le="2.5"}', values: 0+0x30 }
      - { series: 'vlnse_step_seconds_bucket{job="vlnse", instance="c", le="+Inf"}', values: 0+0x30 }
    alert_rule_test:
      - { alertname: VlnseSlowSteps, eval_time: 5m }
      - alertname: VlnseSlowSteps
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "The p99 step on a takes over a second. Add replicas or cores." }

  # A wrong token is tried again and again; a bad step comes once.
  - interval: 1m
    input_series:
      - { series: 'vlnse_refusals_total{job="vlnse", instance="a", cause="unauthenticated"}', values: 0+1x30 }
      - { series: 'vlnse_refusals_total{job="vlnse", instance="a", cause="invalid_input"}', values: 0x4 1x25 }
    alert_rule_test:
      - { alertname: VlnseClientsRejected, eval_time: 7m }
      - alertname: VlnseClientsRejected
        eval_time: 21m
        exp_alerts:
          - exp_labels: { severity: warning, cause: unauthenticated }
            exp_annotations: { summary: "Clients keep being refused for unauthenticated. Their own errors say more." }

  # A reload that works is no news.
  - interval: 1m
    input_series:
      - { series: 'vlnse_reloads_total{job="vlnse", instance="a", result="loaded"}', values: 0 1x30 }
      - { series: 'vlnse_reloads_total{job="vlnse", instance="a", result="failed"}', values: 0x9 1x20 }
    alert_rule_test:
      - { alertname: VlnseReloadFailed, eval_time: 5m }
      - alertname: VlnseReloadFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, job: vlnse, instance: a, result: failed }
            exp_annotations: { summary: "a refused a new bundle and still serves the old. Its log says why." }
      - { alertname: VlnseReloadFailed, eval_time: 30m }

  # The disk is full for a moment.
  - interval: 1m
    input_series:
      - { series: 'vlnse_recordings_lost_total{job="vlnse", instance="a", cause="write_failed"}', values: 0x9 3x20 }
    alert_rule_test:
      - { alertname: VlnseRecordingsLost, eval_time: 5m }
      - alertname: VlnseRecordingsLost
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, job: vlnse, instance: a, cause: write_failed }
            exp_annotations: { summary: "a is losing recordings. Check the disk of its --record folder." }
      - { alertname: VlnseRecordingsLost, eval_time: 30m }

  # b takes 40 minutes to follow a.
  - interval: 1m
    input_series:
      - { series: 'vlnse_bundle_info{job="vlnse", instance="a", bundle="new"}', values: 1x80 }
      - { series: 'vlnse_bundle_info{job="vlnse", instance="b", bundle="old"}', values: 1x39 stale }
      - { series: 'vlnse_bundle_info{job="vlnse", instance="b", bundle="new"}', values: _x40 1x40 }
    alert_rule_test:
      - { alertname: VlnseMixedBundles, eval_time: 20m }
      - alertname: VlnseMixedBundles
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "Replicas serve different bundles. Finish the rollout." }
      - { alertname: VlnseMixedBundles, eval_time: 80m }

  # Each model has a bundle of its own.
  - interval: 1m
    input_series:
      - { series: 'vlnse_bundle_info{job="vlnse", instance="a", model="office", bundle="x"}', values: 1x40 }
      - { series: 'vlnse_bundle_info{job="vlnse", instance="a", model="depot", bundle="y"}', values: 1x40 }
    alert_rule_test:
      - { alertname: VlnseMixedBundles, eval_time: 35m }

  # 30% are outvoted for ten hours, and then 60%.
  - interval: 1m
    input_series:
      - { series: 'vlnse_member_disagreement_count{job="vlnse", instance="a"}', values: 0+100x680 }
      - { series: 'vlnse_member_disagreement_sum{job="vlnse", instance="a"}', values: 0+30x600 18060+60x79 }
    alert_rule_test:
      - { alertname: VlnseMembersDisagree, eval_time: 600m }
      - { alertname: VlnseMembersDisagree, eval_time: 620m }
      - alertname: VlnseMembersDisagree
        eval_time: 670m
        exp_alerts:
          - exp_labels: { severity: info }
            exp_annotations: { summary: "Members disagree more than usual. Check the robots' cameras and features, and any new bundle." }
