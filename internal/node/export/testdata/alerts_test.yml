# For `promtool test rules`. Node a is in every kind of trouble from minute 30 on. Node b is busy and well.
rule_files:
  - ../../../../jobs/alerts.yml

tests:
  - interval: 1m
    input_series:
      - { series: 'paddock_audit_events_total{instance="a",namespace="red",type="tripwire"}', values: "_x40 1+0x40" }
      - { series: 'paddock_audit_events_total{instance="a",namespace="red",type="lost"}', values: "1+0x40 2+0x40" }
      - { series: 'paddock_egress_denials_total{instance="a",namespace="red",code="shared_budget"}', values: "_x40 1+0x40" }
      - { series: 'paddock_egress_decisions_total{instance="a",namespace="red",verdict="deny"}', values: "0+0x30 0+600x20 12000+0x30" }
      - { series: 'paddock_tasks_ended_total{instance="a",outcome="lost"}', values: "0+0x30 0+1x15 15+0x35" }
      - { series: 'paddock_records_full{instance="a",namespace="red"}', values: "0+0x30 1+0x20 0+0x30" }
      - { series: 'paddock_record_delivery_failures_total{instance="a",sink="webhook"}', values: "0+0x30 1+1x20 21+0x30" }
      - { series: 'up{instance="a",job="paddock"}', values: "1+0x30 0+0x20 1+0x30" }

      - { series: 'paddock_audit_events_total{instance="b",namespace="blue",type="exec"}', values: "_x40 1+500x40" }
      - { series: 'paddock_egress_denials_total{instance="b",namespace="blue",code="token_budget"}', values: "0+1x80" }
      - { series: 'paddock_egress_decisions_total{instance="b",namespace="blue",verdict="deny"}', values: "0+5x80" }
      - { series: 'paddock_tasks_ended_total{instance="b",outcome="exited"}', values: "0+100x80" }
      - { series: 'paddock_tasks_ended_total{instance="b",outcome="lost"}', values: "0+1x80" }
      - { series: 'paddock_record_delivery_failures_total{instance="b",sink="s3"}', values: "0+0x45 1+0x35" }
      - { series: 'up{instance="b",job="paddock"}', values: "1+0x48 0 1+0x30" }

    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 29m
        exp_samples: []
      - expr: count by (alertname, instance, namespace) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - { labels: '{alertname="PaddockTripwire",instance="a",namespace="red"}', value: 1 }
          - { labels: '{alertname="PaddockAuditEventsLost",instance="a",namespace="red"}', value: 1 }
          - { labels: '{alertname="PaddockBudgetExhausted",instance="a",namespace="red"}', value: 1 }
          - { labels: '{alertname="PaddockManyDenials",namespace="red"}', value: 1 }
          - { labels: '{alertname="PaddockTasksFailing",instance="a"}', value: 1 }
          - { labels: '{alertname="PaddockRecordsFull",instance="a",namespace="red"}', value: 1 }
          - { labels: '{alertname="PaddockDeliveryFailing",instance="a"}', value: 1 }
          - { labels: '{alertname="PaddockNodeDown",instance="a"}', value: 1 }
      - expr: ALERTS{alertstate="firing"}
        eval_time: 79m
        exp_samples: []
