# A release that busts turn after turn.
rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 15s
group_eval_order: [prefixwatch.releases, prefixwatch.proxy, prefixwatch.recording] # the order that is slowest to fire

tests:
  # Deployed at 10m, with 4 of the agent's 80 turns a minute. Its series begin at the next scrape, at zero. Each turn
  # loses ten cents, which is $24 an hour; the estimate lacks that first scrape.
  - name: a canary with 5% of the traffic pages within five minutes of its deploy
    interval: 15s
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.4", verdict="append"}'
        values: 0+19x80
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: _x41 0+1x39
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="volatile", pattern="repeated", weight="heavy"}'
        values: _x41 0+1x39
      - series: 'prefixwatch_lost_tokens_total{agent="support-bot", release="1.5", reason="bust", section="instructions", cause="volatile"}'
        values: _x41 0+30000x39
      - series: 'prefixwatch_lost_usd_total{agent="support-bot", release="1.5", reason="bust", section="instructions", cause="volatile"}'
        values: _x41 0+0.1x39
      - series: 'prefixwatch_release_first_seen_timestamp_seconds{agent="support-bot", release="1.5"}'
        values: _x41 600x39
    alert_rule_test:
      - {eval_time: 13m30s, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}
      - eval_time: 13m45s
        alertname: PrefixwatchRepeatedBusts
        exp_alerts:
          - exp_labels: {severity: critical, agent: support-bot, release: "1.5", section: instructions, cause: volatile}
            exp_annotations:
              summary: A release busts its prompt cache turn after turn.
              description: support-bot 1.5 breaks its prefix again on 100% of its turns, in instructions (volatile).
              cost: $22.29 an hour
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchrepeatedbusts

  - name: a canary with a turn every two minutes pages later
    interval: 2m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.4", verdict="append"}'
        values: 0+20x25
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: 0+1x25
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="volatile", pattern="repeated", weight="heavy"}'
        values: 0+1x25
      - series: 'prefixwatch_lost_tokens_total{agent="support-bot", release="1.5", reason="bust", section="instructions", cause="volatile"}'
        values: 0+30000x25
      - series: 'prefixwatch_lost_usd_total{agent="support-bot", release="1.5", reason="bust", section="instructions", cause="volatile"}'
        values: 0+0.1x25
      - series: 'prefixwatch_release_first_seen_timestamp_seconds{agent="support-bot", release="1.5"}'
        values: 0x25
    alert_rule_test:
      - {eval_time: 25m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}
      - eval_time: 35m
        alertname: PrefixwatchRepeatedBusts
        exp_alerts:
          - exp_labels: {severity: critical, agent: support-bot, release: "1.5", section: instructions, cause: volatile}
            exp_annotations:
              summary: A release busts its prompt cache turn after turn.
              description: support-bot 1.5 breaks its prefix again on 100% of its turns, in instructions (volatile).
              cost: $3.00 an hour
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchrepeatedbusts

  - name: an unknown price is not zero, and the page is sent all the same
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: 0+10x10
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="volatile", pattern="repeated", weight="heavy"}'
        values: 0+10x10
      - series: 'prefixwatch_lost_tokens_total{agent="support-bot", release="1.5", reason="bust", section="instructions", cause="volatile"}'
        values: 0+20000x10
      - series: 'prefixwatch_release_first_seen_timestamp_seconds{agent="support-bot", release="1.5"}'
        values: 0x10
    alert_rule_test:
      - eval_time: 10m
        alertname: PrefixwatchRepeatedBusts
        exp_alerts:
          - exp_labels: {severity: critical, agent: support-bot, release: "1.5", section: instructions, cause: volatile}
            exp_annotations:
              summary: A release busts its prompt cache turn after turn.
              description: support-bot 1.5 breaks its prefix again on 100% of its turns, in instructions (volatile).
              cost: 1.2M tokens an hour at an unknown price
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchrepeatedbusts

  - name: models with and without a price are told apart
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: 0+10x10
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="volatile", pattern="repeated", weight="heavy"}'
        values: 0+10x10
      - series: 'prefixwatch_lost_tokens_total{agent="support-bot", release="1.5", reason="bust", section="instructions", cause="volatile", model="own"}'
        values: 0+20000x10
      - series: 'prefixwatch_lost_tokens_total{agent="support-bot", release="1.5", reason="bust", section="instructions", cause="volatile", model="listed"}'
        values: 0+50000x10
      - series: 'prefixwatch_lost_usd_total{agent="support-bot", release="1.5", reason="bust", section="instructions", cause="volatile", model="listed"}'
        values: 0+0.5x10
      - series: 'prefixwatch_release_first_seen_timestamp_seconds{agent="support-bot", release="1.5"}'
        values: 0x10
    alert_rule_test:
      - eval_time: 10m
        alertname: PrefixwatchRepeatedBusts
        exp_alerts:
          - exp_labels: {severity: critical, agent: support-bot, release: "1.5", section: instructions, cause: volatile}
            exp_annotations:
              summary: A release busts its prompt cache turn after turn.
              description: support-bot 1.5 breaks its prefix again on 100% of its turns, in instructions (volatile).
              cost: $30.00 an hour, and 1.2M tokens an hour at an unknown price
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchrepeatedbusts

  - name: replicas add up, odd names are escaped, and the links follow the external labels
    interval: 1m
    external_labels: {prefixwatch_page: "https://watch.example.com", prefixwatch_runbook: "https://example.com/runbook"}
    input_series:
      - series: 'prefixwatch_turns_total{agent="R&D \"bot\"", release="2+rc/1", verdict="bust", instance="a"}'
        values: 0+0.75x10
      - series: 'prefixwatch_busts_total{agent="R&D \"bot\"", release="2+rc/1", section="instructions", cause="volatile", pattern="repeated", weight="heavy", instance="a"}'
        values: 0+0.75x10
      - series: 'prefixwatch_lost_usd_total{agent="R&D \"bot\"", release="2+rc/1", reason="bust", section="instructions", cause="volatile", instance="a"}'
        values: 0+0.1x10
      - series: 'prefixwatch_turns_total{agent="R&D \"bot\"", release="2+rc/1", verdict="bust", instance="b"}'
        values: 0+0.75x10
      - series: 'prefixwatch_busts_total{agent="R&D \"bot\"", release="2+rc/1", section="instructions", cause="volatile", pattern="repeated", weight="heavy", instance="b"}'
        values: 0+0.75x10
      - series: 'prefixwatch_lost_usd_total{agent="R&D \"bot\"", release="2+rc/1", reason="bust", section="instructions", cause="volatile", instance="b"}'
        values: 0+0.1x10
    alert_rule_test:
      - eval_time: 10m
        alertname: PrefixwatchRepeatedBusts
        exp_alerts:
          - exp_labels: {severity: critical, agent: 'R&D "bot"', release: 2+rc/1, section: instructions, cause: volatile}
            exp_annotations:
              summary: A release busts its prompt cache turn after turn.
              description: >-
                R&D "bot" 2+rc/1 breaks its prefix again on 100% of its turns, in instructions (volatile).
              cost: $12.00 an hour
              page_url: https://watch.example.com/?agent=R%26D+%22bot%22&release=2%2Brc%2F1
              runbook_url: https://example.com/runbook#prefixwatchrepeatedbusts

  - name: a rollback ends it
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: 0+10x10 100x20
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="volatile", pattern="repeated", weight="heavy"}'
        values: 0+10x10 100x20
    alert_rule_test:
      - {eval_time: 21m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}

  - name: low traffic is quiet
    interval: 5m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: 0+1x15
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="volatile", pattern="repeated", weight="heavy"}'
        values: 0+1x15
    alert_rule_test:
      - {eval_time: 10m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}
      - {eval_time: 70m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}

  - name: light busts are quiet, even on every turn
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: 0+100x20
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="messages", cause="volatile", pattern="repeated", weight="light"}'
        values: 0+100x20
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}

  - name: one odd conversation in a busy release is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: 0+100x20
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="bust"}'
        values: 0+5x20
      - series: 'prefixwatch_busts_total{agent="support-bot", release="1.5", section="instructions", cause="volatile", pattern="repeated", weight="heavy"}'
        values: 0+5x20
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchRepeatedBusts, exp_alerts: []}
