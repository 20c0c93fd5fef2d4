# For promtool test rules. In each case the host "a" has the fault, and the others only resemble it.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 1m
tests:
  - name: no path, with and without a job id
    interval: 1m
    input_series:
      - {series: 'braid_longest_stall_seconds{instance="a",pid="1",job_id="7",cause="path_down"}', values: 0 5 65 0}
      - {series: 'braid_longest_stall_seconds{instance="a",pid="2",job_id="7",cause="path_down"}', values: 0 6 66 0}
      - {series: 'braid_longest_stall_seconds{instance="a",pid="3",cause="path_down"}', values: 0 0 11 0}
      - {series: 'braid_longest_stall_seconds{instance="b",pid="1",cause="peer_has_not_posted"}', values: 60+60x3}
    promql_expr_test:
      - {eval_time: 1m, expr: &firing 'sum without (alertstate, severity) (ALERTS{alertstate="firing"})'}
      - {eval_time: 3m, expr: *firing}
    alert_rule_test:
      - eval_time: 2m
        alertname: BraidNoPath
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, job_id: "7"}
            exp_annotations:
              summary: >-
                Job 7 on a is stalled, since every path to a peer is down. Run "braid status --all-users"
                there to find the peer, and restore a path before BRAID_PEER_TIMEOUT ends the job.
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: >-
                A job on a is stalled, since every path to a peer is down. Run "braid status --all-users"
                there to find the peer, and restore a path before BRAID_PEER_TIMEOUT ends the job.

  - name: a fallback to TCP that lasts
    interval: 1m
    input_series:
      - {series: 'braid_fallback_links{instance="a",pid="1",job_id="7"}', values: 0 4 4 0}
      - {series: 'braid_fallback_links{instance="a",pid="2",job_id="7"}', values: 0 2 2 0}
      - {series: 'braid_fallback_links{instance="a",pid="3",job_id="8"}', values: 0x3}
      - {series: 'braid_fallback_links{instance="b",pid="1"}', values: 0 0 4 0}
    promql_expr_test:
      - {eval_time: 1m, expr: *firing}
      - eval_time: 2m
        expr: *firing
        exp_samples: [{value: 1, labels: '{alertname="BraidFallbackToTcp",instance="a",job_id="7"}'}]
      - {eval_time: 3m, expr: *firing}

  - name: a rank that keeps silent
    interval: 1m
    input_series:
      - {series: 'braid_rank_up{instance="a",pid="1",job_id="7"}', values: 1 0 0 0 stale}
      - {series: 'braid_rank_up{instance="a",pid="2",job_id="7"}', values: 1x4}
      - {series: 'braid_rank_up{instance="b",pid="1"}', values: 1 1 0 0 1}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing}
      - eval_time: 3m
        expr: *firing
        exp_samples: [{value: 1, labels: '{alertname="BraidRankNotAnswering",instance="a",job_id="7"}'}]
      - {eval_time: 4m, expr: *firing}

  - name: a NIC that is down and not drained
    interval: 1m
    input_series:
      - {series: 'braid_nic_up{instance="a",pid="1",nic="eth0"}', values: 1 0 0 1}
      - {series: 'braid_nic_up{instance="a",pid="2",nic="eth0"}', values: 1x3}
      - {series: 'braid_nic_drained{instance="a",pid="1",nic="eth0"}', values: 0x3}
      - {series: 'braid_nic_drained{instance="a",pid="1",nic="eth1"}', values: 1x3}
      - {series: 'braid_nic_up{instance="b",pid="1",nic="eth0"}', values: 0x3}
      - {series: 'braid_nic_drained{instance="b",pid="1",nic="eth0"}', values: 1x3}
    promql_expr_test:
      - {eval_time: 1m, expr: *firing}
      - eval_time: 2m
        expr: *firing
        exp_samples: [{value: 1, labels: '{alertname="BraidNicDown",instance="a",nic="eth0"}'}]
      - {eval_time: 3m, expr: *firing}

  - name: a recent failover that was not a drain
    interval: 1m
    input_series:
      - {series: 'braid_failovers_total{instance="a",pid="1",nic="eth0"}', values: 0 0 2+0x12}
      - {series: 'braid_failovers_total{instance="b",pid="1",nic="eth0"}', values: 5+0x14}
      - {series: 'braid_failovers_total{instance="c",pid="1",nic="eth0"}', values: 0 0 2+0x12}
      - {series: 'braid_nic_drained{instance="c",pid="1",nic="eth0"}', values: 0 0 1 0x11}
    promql_expr_test:
      - {eval_time: 1m, expr: *firing}
      - eval_time: 5m
        expr: *firing
        exp_samples: [{value: 1, labels: '{alertname="BraidFailover",instance="a",nic="eth0"}'}]
      - {eval_time: 13m, expr: *firing}

  - name: paths that are slow or lossy most of the time
    interval: 1m
    input_series:
      - {series: 'braid_impaired_paths{instance="a",pid="1",nic="eth0",condition="slow"}', values: 1+0x8 0x6}
      - {series: 'braid_impaired_paths{instance="a",pid="1",nic="eth1",condition="lossy"}', values: 1 1 0 1 1 1 0 1 1 0x6}
      - {series: 'braid_impaired_paths{instance="b",pid="1",nic="eth0",condition="slow"}', values: 1 0x14}
      - {series: 'braid_impaired_paths{instance="c",pid="1",nic="eth0",condition="slow"}', values: 1+0x15}
      - {series: 'braid_nic_drained{instance="c",pid="1",nic="eth0"}', values: 1+0x15}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing}
      - eval_time: 8m
        expr: *firing
        exp_samples:
          - {value: 1, labels: '{alertname="BraidPathSlowOrLossy",instance="a",nic="eth0",condition="slow"}'}
          - {value: 1, labels: '{alertname="BraidPathSlowOrLossy",instance="a",nic="eth1",condition="lossy"}'}
      - {eval_time: 14m, expr: *firing}

  - name: a standby that does not come back
    interval: 1m
    input_series:
      - {series: 'braid_lost_standbys{instance="a",pid="1",nic="eth1"}', values: 0 1+0x5 0}
      - {series: 'braid_lost_standbys{instance="a",pid="1",nic="eth0"}', values: 0x7}
      - {series: 'braid_lost_standbys{instance="b",pid="1",nic="eth1"}', values: 0 1 1 0 1 1 1 0}
      - {series: 'braid_lost_standbys{instance="c",pid="1",nic="eth1"}', values: 1+0x7}
      - {series: 'braid_nic_drained{instance="c",pid="1",nic="eth1"}', values: 1+0x7}
    promql_expr_test:
      - {eval_time: 5m, expr: *firing}
      - eval_time: 6m
        expr: *firing
        exp_samples: [{value: 1, labels: '{alertname="BraidStandbyLost",instance="a",nic="eth1"}'}]
      - {eval_time: 7m, expr: *firing}

  - name: a drain that lasts for a day, in one rank of two
    interval: 1m
    input_series:
      - {series: 'braid_nic_drained{instance="a",pid="1",nic="eth0"}', values: 1+0x1449 0}
      - {series: 'braid_nic_drained{instance="a",pid="2",nic="eth0"}', values: 0+0x1450}
      - {series: 'braid_nic_drained{instance="b",pid="1",nic="eth0"}', values: 1+0x599 0x9 1+0x840}
    promql_expr_test:
      - {eval_time: 23h59m, expr: *firing}
      - eval_time: 24h9m
        expr: *firing
        exp_samples: [{value: 1, labels: '{alertname="BraidNicLeftDrained",instance="a",nic="eth0"}'}]
      - {eval_time: 24h10m, expr: *firing}
