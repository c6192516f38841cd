# Prometheus rules. They expect the hosts' admin listeners under the job `hearth`.
groups:
  - name: hearth
    rules:
      - alert: HearthHostDown
        expr: up{job="hearth"} == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} does not answer." }
      - alert: HearthLeaseLost
        expr: hearth_lease_held == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot reach the database, and refuses its sessions." }
      - alert: HearthFunctionFailing
        expr: |
          sum by (org, function) (rate(hearth_errors_total{code=~"function_failed|timeout|unavailable|snapshot_unusable"}[5m]))
          > 0.05 * (
            sum by (org, function) (rate(hearth_responses_total[5m]))
            or 0 * sum by (org, function) (rate(hearth_errors_total[5m]))
          )
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.org }}/{{ $labels.function }} fails once or more for every 20 answers. See its log." }
      - alert: HearthOverloaded
        expr: sum by (org, function) (rate(hearth_errors_total{code="overloaded"}[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.org }}/{{ $labels.function }} refuses calls. Raise pool.max or the org's quota." }
      - alert: HearthSandboxesFailing
        expr: sum by (org, function, cause) (increase(hearth_sandbox_failures_total[10m])) > 10
        labels: { severity: warning }
        annotations: { summary: "Sandboxes of {{ $labels.org }}/{{ $labels.function }} keep ending: {{ $labels.cause }}." }
      - alert: HearthBacklogOld
        expr: max by (org, function) (hearth_backlog_age_seconds) > 900
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "An invocation of {{ $labels.org }}/{{ $labels.function }} has waited for over 15 minutes." }
      - alert: HearthInvocationsFailed
        expr: max by (org, function) (hearth_backlog_invocations{state="failed"}) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.org }}/{{ $labels.function }} has invocations that failed for good. Retry or remove them." }
      - alert: HearthMemoryFull
        expr: hearth_memory_used_bytes / hearth_memory_limit_bytes > 0.85
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "Sandboxes on {{ $labels.instance }} make way for each other. Add memory or a host." }
      - alert: HearthCertificateExpiring
        expr: hearth_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has no certificate, or one that expires within a week. Its log says why." }
