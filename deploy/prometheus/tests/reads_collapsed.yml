# A stable prefix that the provider does not read.
rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 15s
group_eval_order: [prefixwatch.releases, prefixwatch.proxy, prefixwatch.recording] # the order that is slowest to fire

tests:
  # Deployed at 10m.
  - name: a canary that dropped cache_control pages within five minutes of its deploy
    interval: 15s
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.4", verdict="append"}'
        values: 0+19x80
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.4", kind="cache_read"}'
        values: 0+190000x80
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: _x41 0+1x39
      - series: 'prefixwatch_misses_total{agent="support-bot", release="1.5", reason="no_breakpoint", weight="heavy"}'
        values: _x41 0+1x39
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: _x41 0x39
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="uncached"}'
        values: _x41 0+10000x39
      - series: 'prefixwatch_lost_usd_total{agent="support-bot", release="1.5", reason="no_breakpoint"}'
        values: _x41 0+0.025x39
      - series: 'prefixwatch_release_first_seen_timestamp_seconds{agent="support-bot", release="1.5"}'
        values: _x41 600x39
    alert_rule_test:
      - {eval_time: 13m30s, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}
      - eval_time: 13m45s
        alertname: PrefixwatchReadsCollapsed
        exp_alerts:
          - exp_labels: {severity: critical, agent: support-bot, release: "1.5", reason: no_breakpoint}
            exp_annotations:
              summary: A release keeps its prefix, but the provider no longer reads it from the cache.
              description: >-
                support-bot 1.5 misses the cache on 100% of its turns with its prefix intact (no_breakpoint).
              cost: $5.57 an hour
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchreadscollapsed

  - name: unexplained misses page for an agent that reads well
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.4", verdict="append"}'
        values: 0+76x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.4", kind="cache_read"}'
        values: 0+720000x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.4", kind="uncached"}'
        values: 0+40000x20
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: 0+4x20
      - series: 'prefixwatch_misses_total{agent="support-bot", release="1.5", reason="provider", weight="heavy"}'
        values: 0+4x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: 0x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="uncached"}'
        values: 0+40000x20
      - series: 'prefixwatch_lost_usd_total{agent="support-bot", release="1.5", reason="provider"}'
        values: 0+0.1x20
    alert_rule_test:
      - eval_time: 10m
        alertname: PrefixwatchReadsCollapsed
        exp_alerts:
          - exp_labels: {severity: critical, agent: support-bot, release: "1.5", reason: provider}
            exp_annotations:
              summary: A release keeps its prefix, but the provider no longer reads it from the cache.
              description: support-bot 1.5 misses the cache on 100% of its turns with its prefix intact (provider).
              cost: $6.00 an hour
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchreadscollapsed

  - name: a single-shot app that dropped cache_control pages
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.4", verdict="append"}'
        values: 0+76x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.4", kind="cache_read"}'
        values: 0+720000x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.4", kind="uncached"}'
        values: 0+40000x20
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="new"}'
        values: 0+4x20
      - series: 'prefixwatch_openings_total{agent="support-bot", release="1.5", opening="unmarked"}'
        values: 0+4x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: 0x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="uncached"}'
        values: 0+40000x20
    alert_rule_test:
      - eval_time: 10m
        alertname: PrefixwatchReadsCollapsed
        exp_alerts:
          - exp_labels: {severity: critical, agent: support-bot, release: "1.5", reason: no_breakpoint}
            exp_annotations:
              summary: A release keeps its prefix, but the provider no longer reads it from the cache.
              description: >-
                support-bot 1.5 misses the cache on 100% of its turns with its prefix intact (no_breakpoint).
              cost: not measured
              page_url: http://127.0.0.1:8788/?agent=support-bot&release=1.5
              runbook_url: docs/runbook.md#prefixwatchreadscollapsed

  - name: a provider that has never cached well is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: 0+4x20
      - series: 'prefixwatch_misses_total{agent="support-bot", release="1.5", reason="provider", weight="heavy"}'
        values: 0+4x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: 0x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="uncached"}'
        values: 0+40000x20
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}

  - name: a single-shot app that has never cached is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="new"}'
        values: 0+4x20
      - series: 'prefixwatch_openings_total{agent="support-bot", release="1.5", opening="unmarked"}'
        values: 0+4x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: 0x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="uncached"}'
        values: 0+40000x20
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}

  - name: users who answer after the cache has expired are quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.4", verdict="append"}'
        values: 0+76x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.4", kind="cache_read"}'
        values: 0+720000x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.4", kind="uncached"}'
        values: 0+40000x20
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: 0+4x20
      - series: 'prefixwatch_misses_total{agent="support-bot", release="1.5", reason="expired", weight="heavy"}'
        values: 0+4x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: 0x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="uncached"}'
        values: 0+40000x20
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}

  - name: marking only a long system prompt is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: 0+40x20
      - series: 'prefixwatch_misses_total{agent="support-bot", release="1.5", reason="no_breakpoint", weight="heavy"}'
        values: 0+40x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: 0+400000x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="uncached"}'
        values: 0+80000x20
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}

  - name: low traffic is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_turns_total{agent="support-bot", release="1.5", verdict="append"}'
        values: 0+0.5x20
      - series: 'prefixwatch_misses_total{agent="support-bot", release="1.5", reason="no_breakpoint", weight="heavy"}'
        values: 0+0.5x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="cache_read"}'
        values: 0x20
      - series: 'prefixwatch_tokens_total{agent="support-bot", release="1.5", kind="uncached"}'
        values: 0+40000x20
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchReadsCollapsed, exp_alerts: []}
