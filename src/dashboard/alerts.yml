# Alert rules for the metrics of `kvscope dashboard`.
groups:
  - name: kvscope
    rules:
      - alert: KvscopeStraggler
        expr: kvscope_finding_seconds{kind="slow_worker"} > ignoring (kind, node) group_left () 0.1 * kvscope_step_seconds
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} holds up the job by {{ $value | humanizeDuration }} per step."

      - alert: KvscopeBottleneck
        expr: kvscope_finding_seconds{kind!="slow_worker"} > ignoring (kind, node) group_left () 0.25 * kvscope_step_seconds
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "The finding {{ $labels.kind }} costs {{ $value | humanizeDuration }} per step."

      - alert: KvscopeSlowdown
        expr: avg_over_time(kvscope_step_seconds[5m]) / quantile_over_time(0.5, kvscope_step_seconds[3h]) > 1.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'A step takes {{ $value | printf "%.1f" }} times as long as is usual for this job.'

      # A long evaluation or checkpoint also makes no steps.
      - alert: KvscopeStalled
        expr: kvscope_idle_seconds > 600 unless kvscope_idle_seconds < 10 * kvscope_step_seconds
        labels:
          severity: critical
        annotations:
          summary: "The job has made no step for {{ $value | humanizeDuration }}."

      - alert: KvscopeNodeUnreachable
        expr: kvscope_unreachable_nodes > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} of the job's nodes do not answer."

      - alert: KvscopeUnderReplicated
        expr: kvscope_under_replicated_shards > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} of the job's shards have too few copies. Start another server."

      - alert: KvscopeTooFewWorkers
        expr: kvscope_below_min_workers == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The job has fewer workers than KVSCOPE_MIN_WORKERS, and is waiting for more."

      - alert: KvscopeJobEnded
        expr: kvscope_job_running == 0 and max_over_time(kvscope_job_running[15m]) == 1
        for: 1m
        labels:
          severity: info
        annotations:
          summary: "The job has ended, or the dashboard can no longer reach it."
