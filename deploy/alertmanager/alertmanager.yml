route:
  receiver: ticket
  # One message for each release, however many of its alerts fire.
  group_by: [agent, release]
  group_wait: 15s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: [severity = critical]
      receiver: page
      repeat_interval: 2h

inhibit_rules:
  # A page already names the cause. By agent, since a bad canary also breaks the turns that go back to the old release.
  - source_matchers: [alertname = PrefixwatchRepeatedBusts]
    target_matchers: ['alertname =~ "PrefixwatchStabilityLow|PrefixwatchReleasesAlternating"']
    equal: [agent]
  - source_matchers: [alertname = PrefixwatchReleasesAlternating]
    target_matchers: [alertname = PrefixwatchStabilityLow]
    equal: [agent]

# As they stand these send nothing, and alerts show only in Alertmanager's own page. Give each an integration:
#
#   - name: page
#     webhook_configs:
#       - url: https://pager.example.com/hook
receivers:
  - name: page
  - name: ticket
