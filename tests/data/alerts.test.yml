# Run with `promtool test rules tests/data/alerts.test.yml`.
rule_files:
  - ../../docs/alerts.yml
# Prometheus scrapes and evaluates once a minute by default. The extra millisecond keeps the two from
# falling on one instant, which they never do in real life.
evaluation_interval: 1m

tests:
  - name: a bulkhead that keeps refusing is shedding load
    interval: 1m1ms
    input_series:
      - series: 'weir_admitted_total{job="api", instance="a", kind="bulkhead", limit="db"}'
        values: 0+1000x30
      - series: 'weir_refused_total{job="api", instance="a", kind="bulkhead", limit="db", reason="full"}'
        values: 0+20x30
      - series: 'weir_keys{job="api", instance="a", kind="bulkhead", limit="db"}'
        values: 0x30
    alert_rule_test:
      - alertname: SheddingLoad
        eval_time: 4m
        exp_alerts: []
      - alertname: SheddingLoad
        eval_time: 10m
        exp_alerts:
          - exp_labels: { job: api, limit: db }
            exp_annotations: { summary: "db refuses over 1% as many requests as it admits" }

  - name: few refusals, drains, rate limits and limits for each client are not
    interval: 1m1ms
    input_series:
      - series: 'weir_admitted_total{job="api", instance="a", kind="bulkhead", limit="few"}'
        values: 0+1000x30
      - series: 'weir_refused_total{job="api", instance="a", kind="bulkhead", limit="few", reason="full"}'
        values: 0+5x30
      - series: 'weir_admitted_total{job="api", instance="a", kind="bulkhead", limit="drained"}'
        values: 0+1000x30
      - series: 'weir_refused_total{job="api", instance="a", kind="bulkhead", limit="drained", reason="draining"}'
        values: 0+500x30
      - series: 'weir_admitted_total{job="api", instance="a", kind="rate", limit="api"}'
        values: 0+1000x30
      - series: 'weir_refused_total{job="api", instance="a", kind="rate", limit="api", reason="rate_limited"}'
        values: 0+500x30
      - series: 'weir_admitted_total{job="api", instance="a", kind="bulkhead", limit="streams"}'
        values: 0+1000x30
      - series: 'weir_refused_total{job="api", instance="a", kind="bulkhead", limit="streams", reason="full"}'
        values: 0+500x30
      - series: 'weir_keys{job="api", instance="a", kind="bulkhead", limit="streams"}'
        values: 3x30
    alert_rule_test:
      - alertname: SheddingLoad
        eval_time: 20m
        exp_alerts: []

  - name: a bulkhead that has been given plans is not judged
    interval: 1m1ms
    input_series:
      - series: 'weir_in_flight{job="api", instance="a", kind="bulkhead", limit="db"}'
        values: 9x30
      - series: 'weir_limit{job="api", instance="a", kind="bulkhead", limit="db"}'
        values: 0x30
    alert_rule_test:
      - alertname: BulkheadNearlyFull
        eval_time: 20m
        exp_alerts: []

  - name: a local bulkhead is judged on each replica
    interval: 1m1ms
    input_series:
      - series: 'weir_in_flight{job="api", instance="a", kind="bulkhead", limit="db"}'
        values: 9x30
      - series: 'weir_limit{job="api", instance="a", kind="bulkhead", limit="db"}'
        values: 10x30
      - series: 'weir_in_flight{job="api", instance="b", kind="bulkhead", limit="db"}'
        values: 5x30
      - series: 'weir_limit{job="api", instance="b", kind="bulkhead", limit="db"}'
        values: 10x30
      - series: 'weir_keys{job="api", instance="a", kind="bulkhead", limit="db"}'
        values: 0x30
    alert_rule_test:
      - alertname: BulkheadNearlyFull
        eval_time: 9m
        exp_alerts: []
      - alertname: BulkheadNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: api, instance: a, kind: bulkhead, limit: db, scope: replica }
            exp_annotations: { summary: "db is over 80% full" }

  - name: a shared bulkhead is judged on the sum of its replicas
    interval: 1m1ms
    input_series:
      - series: 'weir_in_flight{job="api", instance="a", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 3x30
      - series: 'weir_limit{job="api", instance="a", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 10x30
      - series: 'weir_in_flight{job="api", instance="b", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 3x30
      - series: 'weir_limit{job="api", instance="b", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 10x30
      - series: 'weir_in_flight{job="api", instance="c", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 3x30
      - series: 'weir_limit{job="api", instance="c", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 10x30
    alert_rule_test:
      - alertname: BulkheadNearlyFull
        eval_time: 9m
        exp_alerts: []
      - alertname: BulkheadNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: api, limit: your-shared-bulkhead, scope: fleet }
            exp_annotations: { summary: "your-shared-bulkhead is over 80% full" }

  - name: a shared bulkhead that one replica fills fires once
    interval: 1m1ms
    input_series:
      - series: 'weir_in_flight{job="api", instance="a", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 9x30
      - series: 'weir_limit{job="api", instance="a", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 10x30
    alert_rule_test:
      - alertname: BulkheadNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: api, limit: your-shared-bulkhead, scope: fleet }
            exp_annotations: { summary: "your-shared-bulkhead is over 80% full" }

  - name: bulkheads with room, with keys or with a short peak are not nearly full
    interval: 1m1ms
    input_series:
      - series: 'weir_in_flight{job="api", instance="a", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 3x30
      - series: 'weir_limit{job="api", instance="a", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 10x30
      - series: 'weir_in_flight{job="api", instance="b", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 4x30
      - series: 'weir_limit{job="api", instance="b", kind="bulkhead", limit="your-shared-bulkhead"}'
        values: 10x30
      - series: 'weir_in_flight{job="api", instance="a", kind="bulkhead", limit="streams"}'
        values: 40x30
      - series: 'weir_limit{job="api", instance="a", kind="bulkhead", limit="streams"}'
        values: 1x30
      - series: 'weir_keys{job="api", instance="a", kind="bulkhead", limit="streams"}'
        values: 40x30
      - series: 'weir_in_flight{job="api", instance="a", kind="bulkhead", limit="your-shared-bulkhead-with-a-key"}'
        values: 40x30
      - series: 'weir_limit{job="api", instance="a", kind="bulkhead", limit="your-shared-bulkhead-with-a-key"}'
        values: 1x30
      - series: 'weir_in_flight{job="api", instance="a", kind="bulkhead", limit="db"}'
        values: 2x10 10x4 2x14
      - series: 'weir_limit{job="api", instance="a", kind="bulkhead", limit="db"}'
        values: 10x30
    alert_rule_test:
      - alertname: BulkheadNearlyFull
        eval_time: 16m
        exp_alerts: []
      - alertname: BulkheadNearlyFull
        eval_time: 25m
        exp_alerts: []

  - name: an outage of Redis fires until it ends
    interval: 1m1ms
    input_series:
      - series: 'weir_store_failures_total{job="api", instance="a", kind="rate", limit="api"}'
        values: 0+10x10 100x20
    alert_rule_test:
      - alertname: LimitNotShared
        eval_time: 8m
        exp_alerts:
          - exp_labels: { job: api, limit: api }
            exp_annotations: { summary: "Replicas are deciding on api without Redis" }
      - alertname: LimitNotShared
        eval_time: 15m
        exp_alerts: []

  - name: a single failure does not
    interval: 1m1ms
    input_series:
      - series: 'weir_store_failures_total{job="api", instance="a", kind="rate", limit="api"}'
        values: 0x4 1x20
    alert_rule_test:
      - alertname: LimitNotShared
        eval_time: 5m
        exp_alerts: []
      - alertname: LimitNotShared
        eval_time: 7m
        exp_alerts: []
      - alertname: LimitNotShared
        eval_time: 6m
        exp_alerts: []
      - alertname: LimitNotShared
        eval_time: 8m
        exp_alerts: []

  - name: a state file that cannot be saved fires until it can
    interval: 1m1ms
    input_series:
      - series: 'weir_state_failures_total{job="api", instance="a"}'
        values: 0+60x10 600x20
    alert_rule_test:
      - alertname: StateNotSaved
        eval_time: 8m
        exp_alerts:
          - exp_labels: { job: api, instance: a }
            exp_annotations: { summary: "A restart of a would lose counts" }
      - alertname: StateNotSaved
        eval_time: 15m
        exp_alerts: []
