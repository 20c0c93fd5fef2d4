# Prometheus alert rules for the series of braid metrics. See docs/rollout.md.
#
# An alert about a NIC is raised once for all ranks of its host, and not while that NIC is drained.
# No rule watches the cause peer_has_not_posted, which is normal while another rank loads data or
# writes a checkpoint.
groups:
  - name: braid
    rules:
      - alert: BraidNoPath
        expr: max by (instance, job_id) (braid_longest_stall_seconds{cause="path_down"}) > 10
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ with $labels.job_id }}Job {{ . }}{{ else }}A job{{ end }} on {{ $labels.instance }}
            is stalled, since every path to a peer is down. Run "braid status --all-users" there to
            find the peer, and restore a path before BRAID_PEER_TIMEOUT ends the job.

      - alert: BraidFallbackToTcp
        expr: sum by (instance, job_id) (braid_fallback_links) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ with $labels.job_id }}Job {{ . }}{{ else }}A job{{ end }} on {{ $labels.instance }}
            has fallen back from RDMA to TCP, which is far slower. Run "braid status --all-users"
            there to find the ports, and repair them. Traffic then returns by itself.

      - alert: BraidRankNotAnswering
        expr: count by (instance, job_id) (braid_rank_up == 0)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            A rank {{ with $labels.job_id }}of job {{ . }} {{ end }}on {{ $labels.instance }} does
            not answer. Run "braid status --all-users" there, which says whether it is stopped or of
            another release. If that gets an answer, check the metrics service's release and
            capabilities.

      - alert: BraidNicDown
        expr: >-
          min by (instance, nic) (braid_nic_up) == 0
          unless on (instance, nic) braid_nic_drained == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            Ranks on {{ $labels.instance }} cannot use {{ $labels.nic }}. Run "braid doctor" there
            for the cause, and check the cable and the switch port.

      - alert: BraidFailover
        expr: >-
          sum by (instance, nic) (increase(braid_failovers_total[10m])) > 0
          unless on (instance, nic) max_over_time(braid_nic_drained[10m]) == 1
        labels:
          severity: warning
        annotations:
          summary: >-
            Links have left {{ $labels.nic }} on {{ $labels.instance }} in the last 10 minutes. Run
            "braid status --all-users" there for the cause, and check the NICs at both ends of that path.

      - alert: BraidPathSlowOrLossy
        expr: >-
          max by (instance, nic, condition) (avg_over_time(braid_impaired_paths[5m])) > 0.5
          unless on (instance, nic) max_over_time(braid_nic_drained[5m]) == 1
        # The mean of a new rank covers only its first samples.
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: >-
            A path from {{ $labels.nic }} on {{ $labels.instance }} has been {{ $labels.condition }}
            for minutes. Run "braid status --all-users" there to find its other end, and check the
            speed and the error counters of both NICs and their switch ports.

      - alert: BraidStandbyLost
        expr: >-
          sum by (instance, nic) (braid_lost_standbys) > 0
          unless on (instance, nic) braid_nic_drained == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            A standby path from {{ $labels.nic }} on {{ $labels.instance }} has died, so the next
            fault may stall a job. Run "braid status --all-users" there to find its other end, and
            check the cables and switch ports of both NICs.

      - alert: BraidNicLeftDrained
        expr: max by (instance, nic) (braid_nic_drained) == 1
        for: 1d
        labels:
          severity: info
        annotations:
          summary: >-
            {{ $labels.nic }} on {{ $labels.instance }} has been drained for more than a day. If the
            work on it is done, run "braid undrain --all-users {{ $labels.nic }}" there.
