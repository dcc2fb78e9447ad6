# Prometheus alert rules for the metrics that nodes serve at records.metrics_address. Add this
# file to rule_files, and scrape the nodes with job_name: paddock.
#
# A counter's series begins with its first event, which increase() cannot see. So the rules for
# rare events also fire on a series that is new.

groups:
  - name: paddock
    rules:
      - alert: PaddockTripwire
        expr: |
          increase(paddock_audit_events_total{type="tripwire"}[15m]) > 0
          or (paddock_audit_events_total{type="tripwire"} unless paddock_audit_events_total offset 15m)
        labels:
          severity: critical
        annotations:
          summary: A gateway or a VMM in namespace {{ $labels.namespace }} on {{ $labels.instance }} acted as only a subverted one would

      - alert: PaddockBudgetExhausted
        expr: |
          increase(paddock_egress_denials_total{code=~"shared_budget|batch_budget"}[15m]) > 0
          or (paddock_egress_denials_total{code=~"shared_budget|batch_budget"} unless paddock_egress_denials_total offset 15m)
        labels:
          severity: warning
        annotations:
          summary: Tasks in namespace {{ $labels.namespace }} are refused with {{ $labels.code }}

      - alert: PaddockManyDenials
        expr: sum by (namespace) (rate(paddock_egress_decisions_total{verdict="deny"}[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Namespace {{ $labels.namespace }} is denied more than once a second; see `paddock audit search --nomad --verdict deny --since 15m`

      - alert: PaddockAuditEventsLost
        expr: |
          increase(paddock_audit_events_total{type="lost"}[15m]) > 0
          or (paddock_audit_events_total{type="lost"} unless paddock_audit_events_total offset 15m)
        labels:
          severity: warning
        annotations:
          summary: A record in namespace {{ $labels.namespace }} on {{ $labels.instance }} lacks some events

      - alert: PaddockTasksFailing
        expr: |
          sum by (instance) (increase(paddock_tasks_ended_total{outcome=~"lost|start_failed"}[30m]))
          > 3 + 0.1 * sum by (instance) (increase(paddock_tasks_ended_total[30m]))
        labels:
          severity: warning
        annotations:
          summary: Over a tenth of the tasks on {{ $labels.instance }} are lost or fail to start

      - alert: PaddockRecordsFull
        expr: paddock_records_full == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Namespace {{ $labels.namespace }} starts nothing on {{ $labels.instance }}, because its records take more than max_size

      - alert: PaddockDeliveryFailing
        expr: increase(paddock_record_delivery_failures_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The sink {{ $labels.sink }} keeps failing on {{ $labels.instance }}; Nomad's log there says why

      - alert: PaddockNodeDown
        expr: up{job="paddock"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The plugin on {{ $labels.instance }} serves no metrics, so no other alert can fire for it
