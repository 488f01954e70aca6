# Prometheus rules for the metrics of `catherd serve`. Every server reads the same store, so rules take `max` over them.
groups:
  - name: catherd
    rules:
      - alert: CatherdTasksFailing
        expr: >-
          max by (contract) (rate(catherd_task_outcomes_total{outcome="failed"}[10m]))
          / max by (contract) (sum without (outcome) (rate(catherd_task_outcomes_total[10m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 10% of the tasks of {{ $labels.contract }} fail. See `catherd failures`."}
      - alert: CatherdAnswersDegraded
        expr: max by (contract) (increase(catherd_task_outcomes_total{outcome="degraded"}[30m])) > 5
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.contract }} keeps giving its default answer."}
      - alert: CatherdBacklog
        expr: max by (agent) (catherd_agent_backlog_age_seconds) > 300
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Tasks of {{ $labels.agent }} have waited for a worker for over five minutes."}
      - alert: CatherdModelSlow
        expr: histogram_quantile(0.95, sum by (le, model) (rate(catherd_model_duration_seconds_bucket[10m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The p95 of {{ $labels.model }} is over a minute."}
      - alert: CatherdEffectInDoubt
        expr: max(catherd_open_reviews{kind="in_doubt"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "An effect is in doubt, and its run waits. See `catherd reviews`."}
      - alert: CatherdReviewWaiting
        expr: max by (kind) (catherd_open_review_age_seconds) > 86400
        labels: {severity: warning}
        annotations: {summary: "A review of the kind {{ $labels.kind }} has waited for over a day."}
      - alert: CatherdDrift
        expr: max by (contract, field) (catherd_drift) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.contract }}.{{ $labels.field }} has shifted. See `catherd drift`."}
