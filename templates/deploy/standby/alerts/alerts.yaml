apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: standby}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: capi-move-standby}}
  podMetricsEndpoints: [{port: metrics}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: standby}
spec:
  groups:
    # Each rule drops the pod's labels, so that a new pod does not start the wait again.
    - name: capi-move-standby
      rules:
        - alert: ClusterAPIStandbyIsBehind
          expr: >-
            time() - max(capi_move_standby_last_success_timestamp_seconds) > 300
            or absent(capi_move_standby_last_success_timestamp_seconds)
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: The standby management cluster has not matched the repository for ten minutes or more.
            description: The standby's /healthz and its log give the cause.
        - alert: ClusterAPIStandbyHasGaps
          expr: max(capi_move_standby_gaps) > 0
          for: 1h
          labels: {severity: warning}
          annotations:
            summary: For an hour, the standby has lacked a whole and current copy of some Cluster.
            description: The standby's /healthz and its log name it.
