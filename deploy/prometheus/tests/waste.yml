# Waste of any kind, against the agent's usual share. Each release 2 is deployed at 10m.
rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 15s
group_eval_order: [prefixwatch.releases, prefixwatch.proxy, prefixwatch.recording] # the order that is slowest to fire

tests:
  - name: a single-shot canary that puts retrieved text first pages with its cost
    interval: 15s
    input_series:
      - series: 'prefixwatch_turns_total{agent="librarian", release="1", verdict="new"}'
        values: 0+19x260
      - series: 'prefixwatch_input_bill_total{agent="librarian", release="1"}'
        values: 0+0.1x260
      - series: 'prefixwatch_turns_total{agent="librarian", release="2", verdict="new"}'
        values: _x41 0+1x219
      - series: 'prefixwatch_input_bill_total{agent="librarian", release="2"}'
        values: _x41 0+0.04x219
      - series: 'prefixwatch_waste_total{agent="librarian", release="2", reason="displaced"}'
        values: _x41 0+0.03x219
      - series: 'prefixwatch_lost_usd_total{agent="librarian", release="2", reason="displaced"}'
        values: _x41 0+0.03x219
      - series: 'prefixwatch_release_first_seen_timestamp_seconds{agent="librarian", release="2"}'
        values: _x41 600x219
    alert_rule_test:
      - {eval_time: 14m45s, alertname: PrefixwatchWasteJumped, exp_alerts: []}
      - eval_time: 15m
        alertname: PrefixwatchWasteJumped
        exp_alerts:
          - exp_labels: {severity: critical, agent: librarian, release: "2"}
            exp_annotations:
              summary: A release wastes much more of its input bill than the agent usually does.
              description: librarian 2 wastes 75% of its input bill, mostly as "displaced".
              cost: $6.82 an hour
              page_url: http://127.0.0.1:8788/?agent=librarian&release=2
              runbook_url: docs/runbook.md#prefixwatchwastejumped

  - name: a smaller jump pages after half an hour, with no price too
    interval: 15s
    input_series:
      - series: 'prefixwatch_turns_total{agent="librarian", release="1", verdict="new"}'
        values: 0+19x260
      - series: 'prefixwatch_input_bill_total{agent="librarian", release="1"}'
        values: 0+0.1x260
      - series: 'prefixwatch_turns_total{agent="librarian", release="2", verdict="new"}'
        values: _x41 0+1x219
      - series: 'prefixwatch_input_bill_total{agent="librarian", release="2"}'
        values: _x41 0+0.04x219
      - series: 'prefixwatch_waste_total{agent="librarian", release="2", reason="unread_writes"}'
        values: _x41 0+0.008x219
    alert_rule_test:
      - {eval_time: 40m, alertname: PrefixwatchWasteJumped, exp_alerts: []}
      - eval_time: 45m
        alertname: PrefixwatchWasteJumped
        exp_alerts:
          - exp_labels: {severity: critical, agent: librarian, release: "2"}
            exp_annotations:
              summary: A release wastes much more of its input bill than the agent usually does.
              description: librarian 2 wastes 20% of its input bill, mostly as "unread_writes".
              cost: unknown, as the model has no price
              page_url: http://127.0.0.1:8788/?agent=librarian&release=2
              runbook_url: docs/runbook.md#prefixwatchwastejumped

  - name: the rebuilds after a changed prompt are quiet
    interval: 15s
    input_series:
      - series: 'prefixwatch_turns_total{agent="librarian", release="1", verdict="new"}'
        values: 0+19x260
      - series: 'prefixwatch_input_bill_total{agent="librarian", release="1"}'
        values: 0+0.1x260
      - series: 'prefixwatch_turns_total{agent="librarian", release="2", verdict="new"}'
        values: _x41 0+1x219
      - series: 'prefixwatch_input_bill_total{agent="librarian", release="2"}'
        values: _x41 0+0.04x219
      - series: 'prefixwatch_waste_total{agent="librarian", release="2", reason="bust", pattern="once"}'
        values: _x41 0+0.03x40 1.2x179
    alert_rule_test:
      - {eval_time: 15m, alertname: PrefixwatchWasteJumped, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchWasteJumped, exp_alerts: []}
      - {eval_time: 45m, alertname: PrefixwatchWasteJumped, exp_alerts: []}

  - name: a new release that wastes as much as the old one is quiet
    interval: 15s
    input_series:
      - series: 'prefixwatch_turns_total{agent="librarian", release="1", verdict="new"}'
        values: 0+19x260
      - series: 'prefixwatch_input_bill_total{agent="librarian", release="1"}'
        values: 0+0.1x260
      - series: 'prefixwatch_turns_total{agent="librarian", release="2", verdict="new"}'
        values: _x41 0+1x219
      - series: 'prefixwatch_input_bill_total{agent="librarian", release="2"}'
        values: _x41 0+0.04x219
      - series: 'prefixwatch_waste_total{agent="librarian", release="1", reason="displaced"}'
        values: 0+0.075x260
      - series: 'prefixwatch_waste_total{agent="librarian", release="2", reason="displaced"}'
        values: _x41 0+0.03x219
    alert_rule_test:
      - {eval_time: 5m, alertname: PrefixwatchWasteJumped, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchWasteJumped, exp_alerts: []}
      - {eval_time: 45m, alertname: PrefixwatchWasteJumped, exp_alerts: []}

  - name: a release that another alert pages for is not paged for twice
    interval: 15s
    input_series:
      - series: 'prefixwatch_turns_total{agent="librarian", release="1", verdict="new"}'
        values: 0+19x260
      - series: 'prefixwatch_input_bill_total{agent="librarian", release="1"}'
        values: 0+0.1x260
      - series: 'prefixwatch_turns_total{agent="librarian", release="2", verdict="bust"}'
        values: _x41 0+1x219
      - series: 'prefixwatch_busts_total{agent="librarian", release="2", pattern="repeated", weight="heavy"}'
        values: _x41 0+1x219
      - series: 'prefixwatch_input_bill_total{agent="librarian", release="2"}'
        values: _x41 0+0.04x219
      - series: 'prefixwatch_waste_total{agent="librarian", release="2", reason="bust", pattern="repeated"}'
        values: _x41 0+0.03x219
    alert_rule_test:
      - {eval_time: 15m, alertname: PrefixwatchWasteJumped, exp_alerts: []}
      - {eval_time: 45m, alertname: PrefixwatchWasteJumped, exp_alerts: []}
