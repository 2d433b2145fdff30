# New conversations that do not share their opening.
rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 15s
group_eval_order: [prefixwatch.releases, prefixwatch.proxy, prefixwatch.recording] # the order that is slowest to fire

tests:
  # Deployed at 10m.
  - name: a single-shot canary with a clock pages within five minutes of its deploy
    interval: 15s
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.4", verdict="new"}'
        values: 0+19x80
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="new"}'
        values: _x41 0+1x39
      - series: 'prefixwatch_openings_total{agent="support-bot", release="1.5", opening="volatile", section="instructions"}'
        values: _x41 0+1x39
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: _x41 0x39
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_write"}'
        values: _x41 0+10000x39
      - series: 'prefixwatch_lost_tokens_total{agent="support-bot", release="1.5", reason="opening", section="instructions", cause="volatile"}'
        values: _x41 0+9000x39
      - series: 'prefixwatch_lost_usd_total{agent="support-bot", release="1.5", reason="opening", section="instructions", cause="volatile"}'
        values: _x41 0+0.03x39
      - series: 'prefixwatch_release_first_seen_timestamp_seconds{agent="support-bot", release="1.5"}'
        values: _x41 600x39
    alert_rule_test:
      - {eval_time: 13m30s, alertname: PrefixwatchOpeningsNotShared, exp_alerts: []}
      - eval_time: 13m45s
        alertname: PrefixwatchOpeningsNotShared
        exp_alerts:
          - exp_labels: {severity: critical, agent: support-bot, release: "1.5", section: instructions, cause: volatile}
            exp_annotations:
              summary: A release's new conversations do not share their opening.
              description: >-
                support-bot 1.5 opens each conversation differently, in instructions (volatile), and pays again for 90%
                of its input.
              cost: $6.69 an hour
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchopeningsnotshared

  - name: a start time in long conversations is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_openings_total{agent="support-bot", release="1.5", opening="volatile", section="instructions"}'
        values: 0+4x20
      - series: 'prefixwatch_lost_tokens_total{agent="support-bot", release="1.5", reason="opening", section="instructions", cause="volatile"}'
        values: 0+36000x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: 0+2000000x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_write"}'
        values: 0+100000x20
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixwatchOpeningsNotShared, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchOpeningsNotShared, exp_alerts: []}

  # Many replicas, each with its own start time in the prompt.
  - name: openings that the provider reads all the same are quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_openings_total{agent="support-bot", release="1.5", opening="volatile", section="instructions"}'
        values: 0+40x20
      - series: 'prefixwatch_lost_tokens_total{agent="support-bot", release="1.5", reason="opening", section="instructions", cause="volatile"}'
        values: 0+360000x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: 0+360000x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="uncached"}'
        values: 0+40000x20
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixwatchOpeningsNotShared, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchOpeningsNotShared, exp_alerts: []}

  - name: low traffic is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_openings_total{agent="support-bot", release="1.5", opening="volatile", section="instructions"}'
        values: 0+0.5x20
      - series: 'prefixwatch_lost_tokens_total{agent="support-bot", release="1.5", reason="opening", section="instructions", cause="volatile"}'
        values: 0+4500x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: 0x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_write"}'
        values: 0+5000x20
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixwatchOpeningsNotShared, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchOpeningsNotShared, exp_alerts: []}
