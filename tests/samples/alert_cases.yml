# For `promtool test rules`: each alert fires when it should, and not before.
rule_files: [rules.yml]
tests:
  - name: only a costly finding that lasts
    interval: 1m
    input_series:
      - { series: kvscope_step_seconds, values: 1x20 }
      - { series: 'kvscope_finding_seconds{kind="slow_worker",node="worker1"}', values: 0.5x20 }
      - { series: 'kvscope_finding_seconds{kind="slow_worker",node="worker2"}', values: 0.05x20 }
      - { series: 'kvscope_finding_seconds{kind="slow_worker",node="worker3"}', values: 0.5 0.5 stale }
      - { series: 'kvscope_finding_seconds{kind="input_bound"}', values: 0.3x20 }
    alert_rule_test:
      - { eval_time: 1m, alertname: KvscopeStraggler, exp_alerts: [] }
      - eval_time: 2m
        alertname: KvscopeStraggler
        exp_alerts:
          - exp_labels: { kind: slow_worker, node: worker1, severity: warning }
            exp_annotations: { summary: worker1 holds up the job by 500ms per step. }
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 16m
        exp_samples:
          - { labels: '{alertname="KvscopeStraggler"}', value: 1 }
          - { labels: '{alertname="KvscopeBottleneck"}', value: 1 }

  - name: a job that is healthy for an hour, and then has every fault
    interval: 1m
    input_series:
      - { series: kvscope_step_seconds, values: 1x60 2x20 }
      - { series: kvscope_idle_seconds, values: 0.5x60 60+60x20 }
      - { series: kvscope_unreachable_nodes, values: 0x60 1x20 }
      - { series: kvscope_under_replicated_shards, values: 0x60 1x20 }
      - { series: kvscope_below_min_workers, values: 0x60 1x20 }
      - { series: kvscope_job_running, values: 1x75 0x5 }
    promql_expr_test:
      - { expr: *firing, eval_time: 60m, exp_samples: [] }
      - expr: *firing
        eval_time: 80m
        exp_samples:
          - { labels: '{alertname="KvscopeSlowdown"}', value: 1 }
          - { labels: '{alertname="KvscopeStalled"}', value: 1 }
          - { labels: '{alertname="KvscopeNodeUnreachable"}', value: 1 }
          - { labels: '{alertname="KvscopeUnderReplicated"}', value: 1 }
          - { labels: '{alertname="KvscopeTooFewWorkers"}', value: 1 }
          - { labels: '{alertname="KvscopeJobEnded"}', value: 1 }

  - name: long steps are no stall, and a job that never began has not ended
    interval: 1m
    input_series:
      - { series: kvscope_step_seconds, values: 900x20 }
      - { series: kvscope_idle_seconds, values: 800x20 }
      - { series: kvscope_job_running, values: 0x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 20m, exp_samples: [] }
