# Load with `rule_files`. docs/metrics.md describes each alert.
groups:
  - name: reprise
    rules:
      # Each hit rate is absent while its window has fewer than 20 requests.
      - record: feature:reprise_hit_rate:10m
        expr: |
          sum by (tenant, feature) (rate(reprise_cache_tokens_total{kind="reused"}[10m]))
            / sum by (tenant, feature) (rate(reprise_cache_tokens_total{kind="prompt"}[10m]))
          and sum by (tenant, feature) (increase(reprise_cache_requests_total[10m])) >= 20
      - record: feature:reprise_hit_rate:1h
        expr: |
          sum by (tenant, feature) (rate(reprise_cache_tokens_total{kind="reused"}[1h]))
            / sum by (tenant, feature) (rate(reprise_cache_tokens_total{kind="prompt"}[1h]))
          and sum by (tenant, feature) (increase(reprise_cache_requests_total[1h])) >= 20
      - record: tenant:reprise_cost_dollars:1h
        expr: sum by (tenant) (increase(reprise_cost_dollars_total{cache="with"}[1h]))

      - alert: RepriseHitRateLow
        expr: feature:reprise_hit_rate:1h < 0.7
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Only {{ $value | humanizePercentage }} of prompt tokens are reused. See /cache/causes.
      - alert: RepriseHitRateVeryLow
        expr: feature:reprise_hit_rate:1h < 0.6
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: Only {{ $value | humanizePercentage }} of prompt tokens are reused. See /cache/causes.
      - alert: RepriseHitRateFell
        expr: feature:reprise_hit_rate:1h offset 20m - feature:reprise_hit_rate:10m > 0.25
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The hit rate fell sharply. Look for a change to the prompt in /cache/causes.
      - alert: RepriseSystemPromptMissed
        expr: |
          sum by (tenant, feature) (rate(reprise_cache_section_tokens_total{section="system", kind="reused"}[1h]))
            / sum by (tenant, feature) (rate(reprise_cache_section_tokens_total{section="system", kind="prompt"}[1h]))
            < 0.9
          and feature:reprise_hit_rate:1h
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Only {{ $value | humanizePercentage }} of the system prompt is reused. Something in it changes.
      - alert: RepriseWritesNeverRead
        expr: |
          sum by (tenant, feature) (increase(reprise_cache_warnings_total{kind="writes_never_read"}[1h])) > 0
          or (
            sum by (tenant, feature) (increase(reprise_cache_tokens_total{kind="written"}[1h]))
              > sum by (tenant, feature) (increase(reprise_cache_tokens_total{kind="reused"}[1h]))
            and feature:reprise_hit_rate:1h
          )
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Prefixes are leased and not read. Remove the breakpoints, or increase their TTL.
      - alert: RepriseRetryLoop
        expr: sum by (tenant, feature) (increase(reprise_cache_warnings_total{kind="retry_loop"}[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: A client keeps retrying a prompt whose output is truncated. See /cache/requests.
      - alert: RepriseSpendDoubled
        expr: |
          avg_over_time(tenant:reprise_cost_dollars:1h[1d])
            > 2 * (avg_over_time(tenant:reprise_cost_dollars:1h[7d] offset 1d) > 0)
        labels: { severity: warning }
        annotations:
          summary: The last day cost more than twice the daily average, at vendor prices.
