# Compaction, full windows and refusals.
rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 15s
group_eval_order: [prefixwatch.releases, prefixwatch.proxy, prefixwatch.recording] # the order that is slowest to fire

tests:
  - name: compacting turn after turn is a warning
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: 0+8x20
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="compaction"}'
        values: 0+2x20
      - series: 'prefixwatch_compactions_total{agent="support-bot", release="1.5", pattern="repeated"}'
        values: 0+2x20
    alert_rule_test:
      - {eval_time: 7m, alertname: PrefixwatchRepeatedCompaction, exp_alerts: []}
      - eval_time: 9m
        alertname: PrefixwatchRepeatedCompaction
        exp_alerts:
          - exp_labels: {severity: warning, agent: support-bot, release: "1.5"}
            exp_annotations:
              summary: A release compacts turn after turn.
              description: support-bot 1.5 compacts a window that it has only just opened, on 20% of its turns.
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchrepeatedcompaction

  - name: ordinary compaction is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: 0+90x35
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="compaction"}'
        values: 0+10x35
      - series: 'prefixwatch_compactions_total{agent="support-bot", release="1.5", pattern="once"}'
        values: 0+9x35
      - series: 'prefixwatch_compactions_total{agent="support-bot", release="1.5", pattern="repeated"}'
        values: 0+1x35
      - series: 'prefixwatch_misses_total{agent="support-bot", release="1.5", reason="compaction", weight="heavy"}'
        values: 0+10x35
      - series: 'prefixwatch_window_fill_ratio_count{agent="support-bot", release="1.5"}'
        values: 0+100x35
      - series: 'prefixwatch_window_fill_ratio_bucket{agent="support-bot", release="1.5", le="0.9"}'
        values: 0+88x35
    alert_rule_test:
      - {eval_time: 35m, alertname: PrefixwatchRepeatedCompaction, exp_alerts: []}
      - {eval_time: 35m, alertname: PrefixwatchWindowsNearlyFull, exp_alerts: []}
      - {eval_time: 35m, alertname: PrefixwatchStabilityLow, exp_alerts: []}
      - {eval_time: 35m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}

  - name: windows that stay nearly full are a warning
    interval: 1m
    input_series:
      - series: 'prefixwatch_window_fill_ratio_count{agent="support-bot", release="1.5"}'
        values: 0+10x25
      - series: 'prefixwatch_window_fill_ratio_bucket{agent="support-bot", release="1.5", le="0.9"}'
        values: 0+6x25
    alert_rule_test:
      - {eval_time: 18m, alertname: PrefixwatchWindowsNearlyFull, exp_alerts: []}
      - eval_time: 20m
        alertname: PrefixwatchWindowsNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, agent: support-bot, release: "1.5"}
            exp_annotations:
              summary: A release's windows are nearly full.
              description: 40% of the prompts of support-bot 1.5 fill more than 90% of their window.
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchwindowsnearlyfull

  - name: one slow conversation with a full window is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_window_fill_ratio_count{agent="support-bot", release="1.5"}'
        values: 0+0.5x35
      - series: 'prefixwatch_window_fill_ratio_bucket{agent="support-bot", release="1.5", le="0.9"}'
        values: 0x35
    alert_rule_test:
      - {eval_time: 35m, alertname: PrefixwatchWindowsNearlyFull, exp_alerts: []}

  - name: refusals are a warning
    interval: 1m
    input_series:
      - series: 'prefixwatch_refusals_total{agent="support-bot", release="1.5", rule="item"}'
        values: 0+2x20
    alert_rule_test:
      - {eval_time: 7m, alertname: PrefixwatchRefusals, exp_alerts: []}
      - eval_time: 15m
        alertname: PrefixwatchRefusals
        exp_alerts:
          - exp_labels: {severity: warning, agent: support-bot, release: "1.5", rule: item}
            exp_annotations:
              summary: The proxy is refusing a release's turns.
              description: 30 turns of support-bot 1.5 were refused in 15 minutes, under the rule "item".
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchrefusals

  - name: a few refusals, then a restart, are quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_refusals_total{agent="support-bot", release="1.5", rule="item"}'
        values: 40x5 43x4 _ 0x10
    alert_rule_test:
      - {eval_time: 12m, alertname: PrefixwatchRefusals, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchRefusals, exp_alerts: []}
