# For `promtool test rules`. An alert is silent at first, and then fires for the faulty series alone.
rule_files:
  - alerts.yaml

tests:
  - interval: 1m
    input_series:
      - series: 'up{job="windrose", pod="a"}'
        values: 0x30
      - series: 'up{job="windrose", pod="b"}'
        values: 1x30
    alert_rule_test:
      - {alertname: WindroseDown, eval_time: 1m}
      - alertname: WindroseDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: windrose, pod: a}
            exp_annotations:
              summary: "a does not answer Prometheus."
  - interval: 1m
    input_series:
      - series: 'windrose_ready{pod="a"}'
        values: 0x30
      - series: 'windrose_ready{pod="b"}'
        values: 1x30
    alert_rule_test:
      - {alertname: WindroseUnready, eval_time: 1m}
      - alertname: WindroseUnready
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, pod: a}
            exp_annotations:
              summary: "a is not ready. Its /readyz says what it waits for."
  - interval: 1m
    input_series:
      - series: 'windrose_replicas{app="fanout", pod="a"}'
        values: 0x30
      - series: 'windrose_replicas{app="status", pod="b"}'
        values: 0x30
      - series: 'windrose_replicas{app="status", pod="c"}'
        values: 1x30
    alert_rule_test:
      - {alertname: WindroseNothingReconciles, eval_time: 1m}
      - alertname: WindroseNothingReconciles
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, app: fanout}
            exp_annotations:
              summary: "No replica of fanout can renew its lease, so none reconciles."
  - interval: 1m
    input_series:
      - series: 'windrose_gateway_replicas{service="fanout", health="serving"}'
        values: 0x30
      - series: 'windrose_gateway_replicas{service="status", health="serving"}'
        values: 1x30
      - series: 'windrose_gateway_replicas{service="status", health="unready"}'
        values: 0x30
    alert_rule_test:
      - {alertname: WindroseServiceUnreachable, eval_time: 1m}
      - alertname: WindroseServiceUnreachable
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, service: fanout}
            exp_annotations:
              summary: "The gateway finds no healthy replica of fanout."
  - interval: 1m
    input_series:
      - series: 'windrose_grpc_calls_total{app="fanout", pod="a", code="INTERNAL"}'
        values: 0+1x30
      - series: 'windrose_grpc_calls_total{app="fanout", pod="a", code="OK"}'
        values: 0+9x30
      - series: 'windrose_grpc_calls_total{app="status", pod="b", code="NOT_FOUND"}'
        values: 0+9x30
    alert_rule_test:
      - {alertname: WindroseCallsFailing, eval_time: 1m}
      - alertname: WindroseCallsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, app: fanout}
            exp_annotations:
              summary: "More than 5% of the calls to fanout fail through no fault of the caller."
  - interval: 1m
    input_series:
      - series: 'windrose_reconciles_total{app="fanout", pod="a", queue="sets", result="error"}'
        values: 0+5x30
      - series: 'windrose_reconciles_total{app="fanout", pod="a", queue="sets", result="ok"}'
        values: 0+5x30
      - series: 'windrose_reconciles_total{app="status", pod="b", queue="summaries", result="error"}'
        values: 0+1x30
      - series: 'windrose_reconciles_total{app="status", pod="b", queue="summaries", result="ok"}'
        values: 0+9x30
    alert_rule_test:
      - {alertname: WindroseReconcilesFailing, eval_time: 1m}
      - alertname: WindroseReconcilesFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, app: fanout, queue: sets}
            exp_annotations:
              summary: "More than 20% of the reconciles of sets fail. The log of fanout says why."
  - interval: 1m
    input_series:
      - series: 'windrose_queue_wait_seconds_bucket{app="fanout", pod="a", queue="sets", le="30"}'
        values: 0x30
      - series: 'windrose_queue_wait_seconds_bucket{app="fanout", pod="a", queue="sets", le="60"}'
        values: 0+60x30
      - series: 'windrose_queue_wait_seconds_bucket{app="fanout", pod="a", queue="sets", le="+Inf"}'
        values: 0+60x30
      - series: 'windrose_queue_wait_seconds_bucket{app="status", pod="b", queue="summaries", le="30"}'
        values: 0+60x30
      - series: 'windrose_queue_wait_seconds_bucket{app="status", pod="b", queue="summaries", le="60"}'
        values: 0+60x30
      - series: 'windrose_queue_wait_seconds_bucket{app="status", pod="b", queue="summaries", le="+Inf"}'
        values: 0+60x30
    alert_rule_test:
      - {alertname: WindroseQueueSlow, eval_time: 1m}
      - alertname: WindroseQueueSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, app: fanout, queue: sets}
            exp_annotations:
              summary: "sets wait more than 30 s for a worker. Add replicas of fanout."
  - interval: 1m
    input_series:
      - series: 'windrose_queue_depth{pod="a", queue="sets"}'
        values: 3x30
      - series: 'windrose_reconciles_total{pod="a", queue="sets", result="ok"}'
        values: 7x30
      - series: 'windrose_queue_depth{pod="b", queue="sets"}'
        values: 3x30
      - series: 'windrose_reconciles_total{pod="b", queue="sets", result="ok"}'
        values: 0+1x30
    alert_rule_test:
      - {alertname: WindroseQueueStuck, eval_time: 1m}
      - alertname: WindroseQueueStuck
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, pod: a, queue: sets}
            exp_annotations:
              summary: "a has sets waiting, and finishes none."
  - interval: 1m
    input_series:
      - series: 'windrose_kubernetes_requests_total{app="fanout", pod="a", code="none"}'
        values: 0+5x30
      - series: 'windrose_kubernetes_requests_total{app="status", pod="b", code="409"}'
        values: 0+5x30
    alert_rule_test:
      - {alertname: WindroseKubernetesFailing, eval_time: 1m}
      - alertname: WindroseKubernetesFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, app: fanout}
            exp_annotations:
              summary: "An API server fails or throttles more than 10% of the requests of fanout."
  - interval: 1m
    input_series:
      - series: 'windrose_webhook_duration_seconds_count{code="503"}'
        values: 0+1x30
    alert_rule_test:
      - {alertname: WindroseWebhookFailing, eval_time: 1m}
      - alertname: WindroseWebhookFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The webhook cannot answer, so the API server refuses writes."
  - interval: 1m
    input_series:
      - series: 'windrose_delivery_duration_seconds_count{outcome="failed"}'
        values: 0+1x30
      - series: 'windrose_delivery_duration_seconds_count{outcome="healthy"}'
        values: 0+2x30
    alert_rule_test:
      - {alertname: WindroseDeliveriesFailing, eval_time: 1m}
      - alertname: WindroseDeliveriesFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "More than 25% of the clusters that rollouts start fail."
  - interval: 1m
    input_series:
      - series: 'windrose_removals_blocked{app="fanout", pod="a"}'
        values: 1x30
      - series: 'windrose_removals_blocked{app="addon", pod="b"}'
        values: 0x30
    alert_rule_test:
      - {alertname: WindroseRemovalBlocked, eval_time: 1m}
      - alertname: WindroseRemovalBlocked
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, app: fanout}
            exp_annotations:
              summary: "fanout blocks a removal from clusters that are no longer selected. Run windrose doctor."
