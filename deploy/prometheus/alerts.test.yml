# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: healthy traffic, and a feature below the minimum request count
    interval: 1m
    input_series:
      - { series: 'reprise_cache_requests_total{feature="chat", reason="hit"}', values: 0+10x120 }
      - { series: 'reprise_cache_tokens_total{feature="chat", kind="prompt"}', values: 0+10000x120 }
      - { series: 'reprise_cache_tokens_total{feature="chat", kind="reused"}', values: 0+8500x120 }
      - { series: 'reprise_cache_tokens_total{feature="chat", kind="written"}', values: 0+1000x120 }
      - {
          series: 'reprise_cache_section_tokens_total{feature="chat", section="system", kind="prompt"}',
          values: 0+5000x120,
        }
      - {
          series: 'reprise_cache_section_tokens_total{feature="chat", section="system", kind="reused"}',
          values: 0+4900x120,
        }
      - { series: 'reprise_cache_warnings_total{feature="chat", kind="retry_loop"}', values: 0+0x120 }
      - { series: 'reprise_cache_requests_total{feature="rare", reason="first_seen"}', values: 0+0.1x120 }
      - { series: 'reprise_cache_tokens_total{feature="rare", kind="prompt"}', values: 0+100x120 }
      - { series: 'reprise_cache_tokens_total{feature="rare", kind="reused"}', values: 0+0x120 }
    promql_expr_test:
      - { expr: "count_over_time(ALERTS[2h])", eval_time: 2h, exp_samples: [] }

  - name: a release puts a timestamp in the system prompt after two hours
    interval: 1m
    input_series:
      - { series: 'reprise_cache_requests_total{feature="chat", reason="hit"}', values: 0+10x240 }
      - { series: 'reprise_cache_tokens_total{feature="chat", kind="prompt"}', values: 0+10000x240 }
      - { series: 'reprise_cache_tokens_total{feature="chat", kind="reused"}', values: 0+9000x119 1080000+1000x120 }
      - {
          series: 'reprise_cache_section_tokens_total{feature="chat", section="system", kind="prompt"}',
          values: 0+5000x240,
        }
      - {
          series: 'reprise_cache_section_tokens_total{feature="chat", section="system", kind="reused"}',
          values: 0+5000x119 600000+1000x120,
        }
    alert_rule_test:
      - { alertname: RepriseHitRateFell, eval_time: 2h, exp_alerts: [] }
      - alertname: RepriseHitRateFell
        eval_time: 2h10m
        exp_alerts:
          - exp_labels: { feature: chat, severity: critical }
            exp_annotations: { summary: The hit rate fell sharply. Look for a change to the prompt in /cache/causes. }
      - { alertname: RepriseHitRateFell, eval_time: 4h, exp_alerts: [] }
      - alertname: RepriseHitRateVeryLow
        eval_time: 4h
        exp_alerts:
          - exp_labels: { feature: chat, severity: critical }
            exp_annotations: { summary: Only 10% of prompt tokens are reused. See /cache/causes. }
      - alertname: RepriseSystemPromptMissed
        eval_time: 4h
        exp_alerts:
          - exp_labels: { feature: chat, severity: warning }
            exp_annotations: { summary: Only 20% of the system prompt is reused. Something in it changes. }

  - name: a hit rate between the two thresholds
    interval: 1m
    input_series:
      - { series: 'reprise_cache_requests_total{tenant="acme", reason="hit"}', values: 0+10x60 }
      - { series: 'reprise_cache_tokens_total{tenant="acme", kind="prompt"}', values: 0+10000x60 }
      - { series: 'reprise_cache_tokens_total{tenant="acme", kind="reused"}', values: 0+6500x60 }
    alert_rule_test:
      - { alertname: RepriseHitRateVeryLow, eval_time: 1h, exp_alerts: [] }
      - alertname: RepriseHitRateLow
        eval_time: 1h
        exp_alerts:
          - exp_labels: { tenant: acme, severity: warning }
            exp_annotations: { summary: Only 65% of prompt tokens are reused. See /cache/causes. }

  - name: writes that exceed reads, and leases that expired unread
    interval: 1m
    input_series:
      - { series: 'reprise_cache_requests_total{feature="batch", reason="first_seen"}', values: 0+10x60 }
      - { series: 'reprise_cache_tokens_total{feature="batch", kind="prompt"}', values: 0+10000x60 }
      - { series: 'reprise_cache_tokens_total{feature="batch", kind="reused"}', values: 0+100x60 }
      - { series: 'reprise_cache_tokens_total{feature="batch", kind="written"}', values: 0+9000x60 }
      - { series: 'reprise_cache_warnings_total{feature="rare", kind="writes_never_read"}', values: 0+0x29 1+0x30 }
    alert_rule_test:
      - alertname: RepriseWritesNeverRead
        eval_time: 1h
        exp_alerts:
          - exp_labels: { feature: batch, severity: warning }
            exp_annotations: &unread
              summary: Prefixes are leased and not read. Remove the breakpoints, or increase their TTL.
          - { exp_labels: { feature: rare, severity: warning }, exp_annotations: *unread }

  - name: a retry loop that begins and ends
    interval: 1m
    input_series:
      - { series: 'reprise_cache_warnings_total{feature="parse", kind="retry_loop"}', values: 0+0x9 1+1x9 10+0x40 }
    alert_rule_test:
      - { alertname: RepriseRetryLoop, eval_time: 9m, exp_alerts: [] }
      - alertname: RepriseRetryLoop
        eval_time: 11m
        exp_alerts:
          - exp_labels: { feature: parse, severity: critical }
            exp_annotations:
              { summary: A client keeps retrying a prompt whose output is truncated. See /cache/requests. }
      - { alertname: RepriseRetryLoop, eval_time: 1h, exp_alerts: [] }

  - name: spend triples on the third day
    interval: 5m
    input_series:
      - { series: 'reprise_cost_dollars_total{tenant="acme", cache="with"}', values: 0+1x575 576+3x288 }
    alert_rule_test:
      - { alertname: RepriseSpendDoubled, eval_time: 2d, exp_alerts: [] }
      - alertname: RepriseSpendDoubled
        eval_time: 3d
        exp_alerts:
          - exp_labels: { tenant: acme, severity: warning }
            exp_annotations: { summary: "The last day cost more than twice the daily average, at vendor prices." }
