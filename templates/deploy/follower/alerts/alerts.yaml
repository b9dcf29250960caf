apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: follower}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: capi-move-follower}}
  # Without honorLabels, the pod's namespace would take the place of a gap's.
  podMetricsEndpoints: [{port: metrics, honorLabels: true}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: follower}
spec:
  groups:
    # Each rule drops the pod's labels, so that a new pod does not start the wait again.
    - name: capi-move-follower
      rules:
        - alert: ClusterAPIClusterIsClaimed
          expr: max(capi_move_backup_claimed_clusters) > 0
          labels: {severity: critical}
          annotations:
            summary: This management cluster still has Clusters that a restore has claimed for another.
            description: The follower's log names them. Leave them paused, and run `capi-move retire`.
        - alert: ClusterAPIBackupIsOld
          expr: >-
            time() - max(capi_move_backup_last_success_timestamp_seconds) > 300
            or absent(capi_move_backup_last_success_timestamp_seconds)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Changes to Cluster API objects have not been stored for five minutes or more.
            description: The follower's /healthz and its log give the cause.
        - alert: ClusterAPIBackupHasGaps
          expr: max by (namespace, cluster) (capi_move_backup_gap) > 0
          for: 1h
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ if $labels.cluster }}Cluster {{ $labels.namespace }}/{{ $labels.cluster }}{{ else }}Namespace
              {{ $labels.namespace }}{{ end }} has not been whole for an hour, so a restore would not bring it
              back as it is.
            description: The follower's /healthz and its log give the cause.
