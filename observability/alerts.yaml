groups:
  - name: windrose
    rules:
      - alert: WindroseDown
        expr: up{job="windrose"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} does not answer Prometheus."
      - alert: WindroseUnready
        expr: windrose_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} is not ready. Its /readyz says what it waits for."
      - alert: WindroseNothingReconciles
        expr: max by (app) (windrose_replicas) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.app }} can renew its lease, so none reconciles."
      - alert: WindroseServiceUnreachable
        expr: max by (service) (windrose_gateway_replicas{health="serving"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway finds no healthy replica of {{ $labels.service }}."
      - alert: WindroseCallsFailing
        expr: |
          sum by (app) (rate(windrose_grpc_calls_total{
            code=~"UNKNOWN|INTERNAL|UNAVAILABLE|DATA_LOSS|DEADLINE_EXCEEDED"}[5m]))
          / sum by (app) (rate(windrose_grpc_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of the calls to {{ $labels.app }} fail through no fault of the caller."
      - alert: WindroseReconcilesFailing
        expr: |
          sum by (app, queue) (rate(windrose_reconciles_total{result="error"}[5m]))
          / sum by (app, queue) (rate(windrose_reconciles_total[5m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "More than 20% of the reconciles of {{ $labels.queue }} fail. The log of {{ $labels.app }} says why."
      - alert: WindroseQueueSlow
        expr: |
          histogram_quantile(0.9,
            sum by (app, queue, le) (rate(windrose_queue_wait_seconds_bucket[5m]))) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} wait more than 30 s for a worker. Add replicas of {{ $labels.app }}."
      - alert: WindroseQueueStuck
        expr: |
          windrose_queue_depth > 0
          unless on (pod, queue) rate(windrose_reconciles_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} has {{ $labels.queue }} waiting, and finishes none."
      - alert: WindroseKubernetesFailing
        expr: |
          sum by (app) (rate(windrose_kubernetes_requests_total{code=~"5..|429|none"}[5m]))
          / sum by (app) (rate(windrose_kubernetes_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "An API server fails or throttles more than 10% of the requests of {{ $labels.app }}."
      - alert: WindroseWebhookFailing
        expr: sum(rate(windrose_webhook_duration_seconds_count{code=~"5.."}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The webhook cannot answer, so the API server refuses writes."
      - alert: WindroseDeliveriesFailing
        expr: |
          sum(increase(windrose_delivery_duration_seconds_count{outcome="failed"}[15m]))
          / sum(increase(windrose_delivery_duration_seconds_count[15m])) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than 25% of the clusters that rollouts start fail."
      - alert: WindroseRemovalBlocked
        expr: max by (app) (windrose_removals_blocked) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.app }} blocks a removal from clusters that are no longer selected. Run windrose doctor."
