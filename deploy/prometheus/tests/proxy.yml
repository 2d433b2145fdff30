# The proxy's own health.
rule_files: [../recording.yml, ../alerts.yml]
evaluation_interval: 15s
group_eval_order: [prefixwatch.releases, prefixwatch.proxy, prefixwatch.recording] # the order that is slowest to fire

tests:
  - name: every replica down pages
    interval: 1m
    input_series:
      - series: 'up{job="prefixwatch", instance="a:8788"}'
        values: 1x4 0x15
      - series: 'up{job="prefixwatch", instance="b:8788"}'
        values: 1x4 0x15
    alert_rule_test:
      - {eval_time: 6m45s, alertname: PrefixwatchDown, exp_alerts: []}
      - eval_time: 7m
        alertname: PrefixwatchDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No proxy answers.
              description: >-
                Prometheus reaches no replica of prefixwatch. Agents that go through it may have no model.
              runbook_url: docs/runbook.md#prefixwatchdown
      - {eval_time: 20m, alertname: PrefixwatchReplicaDown, exp_alerts: []}

  - name: replicas that vanish from discovery page
    interval: 1m
    input_series:
      - series: 'up{job="prefixwatch", instance="a:8788"}'
        values: 1x4 stale
    alert_rule_test:
      - eval_time: 7m
        alertname: PrefixwatchDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No proxy answers.
              description: >-
                Prometheus reaches no replica of prefixwatch. Agents that go through it may have no model.
              runbook_url: docs/runbook.md#prefixwatchdown

  - name: one replica down is a warning
    interval: 1m
    input_series:
      - series: 'up{job="prefixwatch", instance="a:8788"}'
        values: 1x4 0x15
      - series: 'up{job="prefixwatch", instance="b:8788"}'
        values: 1x20
    alert_rule_test:
      - {eval_time: 20m, alertname: PrefixwatchDown, exp_alerts: []}
      - {eval_time: 14m, alertname: PrefixwatchReplicaDown, exp_alerts: []}
      - eval_time: 15m
        alertname: PrefixwatchReplicaDown
        exp_alerts:
          - exp_labels: {severity: warning, job: prefixwatch, instance: "a:8788"}
            exp_annotations:
              summary: A replica of the proxy does not answer.
              description: Prometheus cannot reach a:8788. Other replicas answer.
              runbook_url: docs/runbook.md#prefixwatchreplicadown

  - name: a restart is quiet
    interval: 1m
    input_series:
      - series: 'up{job="prefixwatch", instance="a:8788"}'
        values: 1x4 0 1x15
    alert_rule_test:
      - {eval_time: 5m45s, alertname: PrefixwatchDown, exp_alerts: []}
      - {eval_time: 7m, alertname: PrefixwatchDown, exp_alerts: []}
      - {eval_time: 15m, alertname: PrefixwatchReplicaDown, exp_alerts: []}

  - name: a store that is away is a warning
    interval: 1m
    input_series:
      - series: 'prefixwatch_store_up{job="prefixwatch", instance="a:8788"}'
        values: 1x4 0x10
    alert_rule_test:
      - {eval_time: 9m, alertname: PrefixwatchStoreTrouble, exp_alerts: []}
      - eval_time: 10m
        alertname: PrefixwatchStoreTrouble
        exp_alerts:
          - exp_labels: {severity: warning, job: prefixwatch, instance: "a:8788"}
            exp_annotations:
              summary: The proxy's store is away or slow.
              description: >-
                a:8788 cannot rely on Redis. Turns still pass, but unjudged: busts go unseen and budgets are not
                enforced.
              runbook_url: docs/runbook.md#prefixwatchstoretrouble

  - name: a store that is slow is a warning
    interval: 1m
    input_series:
      - series: 'prefixwatch_store_up{job="prefixwatch", instance="a:8788"}'
        values: 1x10
      - series: 'prefixwatch_store_errors_total{job="prefixwatch", instance="a:8788"}'
        values: 0+10x10
      - series: 'prefixwatch_turns_total{job="prefixwatch", instance="a:8788"}'
        values: 0+100x10
    alert_rule_test:
      - eval_time: 10m
        alertname: PrefixwatchStoreTrouble
        exp_alerts:
          - exp_labels: {severity: warning, job: prefixwatch, instance: "a:8788"}
            exp_annotations:
              summary: The proxy's store is away or slow.
              description: >-
                a:8788 cannot rely on Redis. Turns still pass, but unjudged: busts go unseen and budgets are not
                enforced.
              runbook_url: docs/runbook.md#prefixwatchstoretrouble

  - name: a restart of the store is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_store_up{job="prefixwatch", instance="a:8788"}'
        values: 1x4 0 1x10
      - series: 'prefixwatch_store_errors_total{job="prefixwatch", instance="a:8788"}'
        values: 0x4 100 120x10
      - series: 'prefixwatch_turns_total{job="prefixwatch", instance="a:8788"}'
        values: 0+100x16
    alert_rule_test:
      - {eval_time: 7m, alertname: PrefixwatchStoreTrouble, exp_alerts: []}
      - {eval_time: 10m, alertname: PrefixwatchStoreTrouble, exp_alerts: []}
      - {eval_time: 11m, alertname: PrefixwatchStoreTrouble, exp_alerts: []}

  - name: analysis errors are a warning
    interval: 1m
    input_series:
      - series: 'prefixwatch_analysis_errors_total{job="prefixwatch", instance="a:8788"}'
        values: 0+1x20
    alert_rule_test:
      - {eval_time: 7m, alertname: PrefixwatchAnalysisErrors, exp_alerts: []}
      - eval_time: 15m
        alertname: PrefixwatchAnalysisErrors
        exp_alerts:
          - exp_labels: {severity: warning, job: prefixwatch, instance: "a:8788"}
            exp_annotations:
              summary: The proxy fails to analyse some turns.
              description: Analysis failed 15 times in 15 minutes on a:8788. The turns still pass.
              runbook_url: docs/runbook.md#prefixwatchanalysiserrors

  - name: one analysis error is quiet
    interval: 1m
    input_series:
      - series: 'prefixwatch_analysis_errors_total{job="prefixwatch", instance="a:8788"}'
        values: 0x4 1x15
    alert_rule_test:
      - {eval_time: 11m, alertname: PrefixwatchAnalysisErrors, exp_alerts: []}
      - {eval_time: 20m, alertname: PrefixwatchAnalysisErrors, exp_alerts: []}
