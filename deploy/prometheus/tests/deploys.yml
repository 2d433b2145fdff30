# Deploys that deserve a warning at most.
rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 15s
group_eval_order: [prefixwatch.releases, prefixwatch.proxy, prefixwatch.recording] # the order that is slowest to fire

tests:
  - name: a changed prompt rebuilds each live conversation once, and is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.4", verdict="append"}'
        values: 0+100x10 1000x35
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: _x10 0 10 60 150+100x32
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: _x10 0 90 140 150+2x10 170x21
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="edited", pattern="once", weight="heavy"}'
        values: _x10 0 90 140 150+2x10 170x21
      - series: 'prefixwatch_misses_total{agent="support-bot", release="1.5", reason="bust", weight="heavy"}'
        values: _x10 0 90 140 150+2x10 170x21
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: _x10 0 100000 600000 1500000+1000000x32
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_write"}'
        values: _x10 0 900000 1400000 1500000+50000x32
    alert_rule_test:
      - {eval_time: 14m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}
      - {eval_time: 14m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}
      - {eval_time: 42m, alertname: PrefixwatchStabilityLow, exp_alerts: []}

  - name: a rollout that alternates for ten minutes is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: 0+90x35
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: 0+10x10 100x25
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="edited", pattern="alternating", weight="heavy"}'
        values: 0+10x10 100x25
    alert_rule_test:
      - {eval_time: 22m, alertname: PrefixwatchReleasesAlternating, exp_alerts: []}
      - {eval_time: 10m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}

  - name: a rollout that keeps alternating is a warning
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.4", verdict="append"}'
        values: 0+50x25
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: 0+40x25
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: 0+10x25
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="edited", pattern="alternating", weight="heavy"}'
        values: 0+10x25
      - series: 'prefixwatch_lost_usd_total{agent="support-bot", release="1.5", reason="bust", section="instructions", cause="edited"}'
        values: 0+0.2x25
    alert_rule_test:
      - {eval_time: 20m, alertname: PrefixwatchReleasesAlternating, exp_alerts: []}
      - {eval_time: 22m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}
      - eval_time: 22m
        alertname: PrefixwatchReleasesAlternating
        exp_alerts:
          - exp_labels: {severity: warning, agent: support-bot, release: "1.5", section: instructions, cause: edited}
            exp_annotations:
              summary: Conversations keep moving between two versions of a prompt.
              description: >-
                10% of the turns of support-bot go back to 1.5 from another prompt, which differs in instructions
                (edited).
              cost: $12.00 an hour
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchreleasesalternating

  - name: an untagged canary with 5% of the traffic is a warning
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="unknown", verdict="append"}'
        values: 0+95x35
      - series: 'prefixwatch_turns_total{agent="support-bot", release="unknown", verdict="bust"}'
        values: 0+5x35
      - series: 'prefixwatch_busts_total{agent="support-bot", release="unknown", section="instructions", cause="volatile", pattern="repeated", weight="heavy"}'
        values: 0+4x35
      - series: 'prefixwatch_busts_total{agent="support-bot", release="unknown", section="tools", cause="added", pattern="once", weight="heavy"}'
        values: 0+1x35
      - series: 'prefixwatch_lost_usd_total{agent="support-bot", release="unknown", reason="bust", section="instructions", cause="volatile"}'
        values: 0+0.5x35
    alert_rule_test:
      - {eval_time: 30m, alertname: PrefixwatchStabilityLow, exp_alerts: []}
      - eval_time: 32m
        alertname: PrefixwatchStabilityLow
        exp_alerts:
          - exp_labels: {severity: warning, agent: support-bot, release: unknown}
            exp_annotations:
              summary: An agent's prefix has been unstable for half an hour.
              description: >-
                support-bot unknown breaks its prefix on 5% of its turns, mostly in instructions (volatile).
              cost: $30.00 an hour
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=unknown
              runbook_url: docs/runbook.md#prefixwatchstabilitylow

  - name: an untagged deploy to every replica pages
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="unknown", verdict="append"}'
        values: 0+100x10 1000x10
      - series: 'prefixwatch_turns_total{agent="support-bot", release="unknown", verdict="bust"}'
        values: 0x10 100+100x9
      - series: 'prefixwatch_busts_total{agent="support-bot", release="unknown", section="instructions", cause="volatile", pattern="repeated", weight="heavy"}'
        values: _x10 0+100x10
      - series: 'prefixwatch_lost_usd_total{agent="support-bot", release="unknown", reason="bust", section="instructions", cause="volatile"}'
        values: _x10 0+1x10
      - series: 'prefixwatch_release_first_seen_timestamp_seconds{agent="support-bot", release="unknown"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 16m
        alertname: PrefixwatchRepeatedBusts
        exp_alerts:
          - exp_labels: {severity: critical, agent: support-bot, release: unknown, section: instructions, cause: volatile}
            exp_annotations:
              summary: A release busts its prompt cache turn after turn.
              description: >-
                support-bot unknown breaks its prefix again on 100% of its turns, in instructions (volatile).
              cost: $60.00 an hour
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=unknown
              runbook_url: docs/runbook.md#prefixwatchrepeatedbusts

  # Its counters fall to zero, which is neither a burst nor a collapse.
  - name: a restart of the proxy is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: 9000+100x10 _ 0+100x33
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: 900+1x10 _ 0+1x33
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="volatile", pattern="repeated", weight="heavy"}'
        values: 900+1x10 _ 0+1x33
    alert_rule_test:
      - {eval_time: 15m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}
      - {eval_time: 43m, alertname: PrefixwatchStabilityLow, exp_alerts: []}

  - name: light busts and low traffic are quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: 0+100x35
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="volatile", pattern="repeated", weight="light"}'
        values: 0+99x35
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="volatile", pattern="alternating", weight="heavy"}'
        values: 0+0.5x35
    alert_rule_test:
      - {eval_time: 35m, alertname: PrefixwatchStabilityLow, exp_alerts: []}
      - {eval_time: 35m, alertname: PrefixwatchReleasesAlternating, exp_alerts: []}
