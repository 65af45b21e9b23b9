# Each alert has a section of its name in docs/runbook.md.
groups:
  - name: oarlock
    rules:
      - alert: OarlockNoLeader
        expr: (max(oarlock_leader) or vector(0)) < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No operator leads. Running work goes on, but nothing is scheduled or repaired.
      - alert: OarlockReconcileFailing
        expr: sum by (kind) (rate(oarlock_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing on a {{ $labels.kind }}.
      - alert: OarlockGangsRolledBack
        expr: sum(increase(oarlock_scheduler_rollbacks_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Gangs are given nodes and then cannot be bound.
      - alert: OarlockTrainingRestarting
        expr: sum by (namespace, training_job) (increase(oarlock_training_restarts_total{cause!="preemption"}[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: TrainingJob {{ $labels.namespace }}/{{ $labels.training_job }} keeps failing.
      - alert: OarlockTrainingStalled
        expr: max by (namespace, training_job) (changes(oarlock_training_step[30m]) + 0 * oarlock_training_step) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: TrainingJob {{ $labels.namespace }}/{{ $labels.training_job }} has workers and takes no steps.
      - alert: OarlockSlowWorker
        expr: max by (namespace, training_job) (oarlock_training_slow_workers) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One worker slows TrainingJob {{ $labels.namespace }}/{{ $labels.training_job }} down.
      - alert: OarlockServingNotReady
        expr: max by (namespace, serving_deployment) (oarlock_serving_ready) < 1
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: ServingDeployment {{ $labels.namespace }}/{{ $labels.serving_deployment }} is not Ready.
      - alert: OarlockServingErrors
        expr: >-
          (sum by (namespace, serving_deployment) (rate(oarlock_router_requests_total{code=~"5..|429"}[5m]))
          or 0 * sum by (namespace, serving_deployment) (rate(oarlock_router_requests_total[5m])))
          / sum by (namespace, serving_deployment) (rate(oarlock_router_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: ServingDeployment {{ $labels.namespace }}/{{ $labels.serving_deployment }} fails or refuses over 1% of requests.
      - alert: OarlockFirstTokenSlow
        expr: >-
          histogram_quantile(0.99, sum by (namespace, serving_deployment, le) (rate(oarlock_router_first_chunk_seconds_bucket[10m])))
          / max by (namespace, serving_deployment) (oarlock_serving_slo_seconds{objective="time_to_first_token"}) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: ServingDeployment {{ $labels.namespace }}/{{ $labels.serving_deployment }} misses its time to first token.
      - alert: OarlockTokensSlow
        expr: >-
          histogram_quantile(0.99, sum by (namespace, serving_deployment, le) (rate(oarlock_router_token_seconds_bucket[10m])))
          / max by (namespace, serving_deployment) (oarlock_serving_slo_seconds{objective="time_per_output_token"}) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: ServingDeployment {{ $labels.namespace }}/{{ $labels.serving_deployment }} misses its time per output token.
      - alert: OarlockAdapterRolledBack
        expr: sum by (namespace, serving_deployment) (increase(oarlock_router_adapter_rejections_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: An adapter revision failed in {{ $labels.namespace }}/{{ $labels.serving_deployment }} and was rolled back.
      - alert: OarlockCatalogUnreachable
        expr: time() - min by (namespace, serving_deployment) (oarlock_router_catalog_read_timestamp_seconds != 0) > 120
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: Routers of {{ $labels.namespace }}/{{ $labels.serving_deployment }} cannot read their adapter catalog.
