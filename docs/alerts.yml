# Prometheus rules for tower-weir. operations.md, in this directory, says what to do when one fires.
groups:
  - name: tower-weir
    rules:
      # The metrics do not say which bulkheads are shared through Redis. Copy this rule for each of
      # yours that has no key, and put its name in the label.
      - record: weir:shared_bulkhead
        expr: vector(1)
        labels:
          limit: your-shared-bulkhead

      # Copy this rule for each shared bulkhead that has a key.
      - record: weir:keyed_bulkhead
        expr: vector(1)
        labels:
          limit: your-shared-bulkhead-with-a-key

      # A bulkhead with a key limits each client, so its totals say nothing about the service's
      # capacity. The local ones are found by the keys that they hold.
      - record: weir:keyed_bulkhead
        expr: group by (limit) (max_over_time(weir_keys{kind="bulkhead"}[15m]) > 0)

      # Refusals during a drain are part of every deploy, so they do not count.
      - alert: SheddingLoad
        for: 5m
        expr: >
          sum by (job, limit) (rate(weir_refused_total{kind="bulkhead", reason!="draining"}[5m]))
          > 0.01 * sum by (job, limit) (rate(weir_admitted_total{kind="bulkhead"}[5m]))
          unless on (limit) weir:keyed_bulkhead
        annotations:
          summary: "{{ $labels.limit }} refuses over 1% as many requests as it admits"

      # Each replica has a local bulkhead to itself. One with plans has no limit to compare with, or a limit of 0.
      - alert: BulkheadNearlyFull
        for: 10m
        expr: >
          avg_over_time(weir_in_flight{kind="bulkhead"}[5m]) > 0.8 * (weir_limit > 0)
          unless on (limit) weir:keyed_bulkhead
          unless on (limit) weir:shared_bulkhead
        labels:
          scope: replica
        annotations:
          summary: "{{ $labels.limit }} is over 80% full"

      # For a shared bulkhead, each replica reports its own work but the whole fleet's limit. The sum
      # comes before the average, so that a replica which has gone is not counted with its successor.
      - record: weir:bulkhead_in_flight:sum
        expr: sum by (job, limit) (weir_in_flight{kind="bulkhead"})
      - alert: BulkheadNearlyFull
        for: 10m
        expr: >
          avg_over_time(weir:bulkhead_in_flight:sum[5m])
          > 0.8 * max by (job, limit) (weir_limit{kind="bulkhead"} > 0)
          and on (limit) weir:shared_bulkhead
        labels:
          scope: fleet
        annotations:
          summary: "{{ $labels.limit }} is over 80% full"

      # A rate needs two scrapes within its range, and a single failure has left the range before `for` is over.
      - alert: LimitNotShared
        for: 3m
        expr: sum by (job, limit) (rate(weir_store_failures_total[3m])) > 0
        annotations:
          summary: "Replicas are deciding on {{ $labels.limit }} without Redis"

      - alert: StateNotSaved
        for: 3m
        expr: rate(weir_state_failures_total[3m]) > 0
        annotations:
          summary: "A restart of {{ $labels.instance }} would lose counts"
