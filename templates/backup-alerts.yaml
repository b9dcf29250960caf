# For the Prometheus Operator. Keep the group for backup-follower.yaml or the one for backup-cronjob.yaml, which
# needs kube-state-metrics. A Prometheus inside the management cluster is lost with it, so prefer one outside.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: follower, namespace: capi-move}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: capi-move-follower}}
  podMetricsEndpoints: [{port: metrics}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: backup, namespace: capi-move}
spec:
  groups:
    - name: capi-move-follower
      rules:
        - alert: ClusterAPIBackupIsOld
          expr: >-
            time() - capi_move_backup_last_success_timestamp_seconds > 300
            or absent(capi_move_backup_last_success_timestamp_seconds)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Changes to Cluster API objects have not been stored for ten minutes.
            description: The follower's /healthz and its log give the cause.
        - alert: ClusterAPIBackupHasGaps
          expr: capi_move_backup_gaps > 0
          for: 1h
          labels: {severity: warning}
          annotations:
            summary: A Cluster has not been whole for an hour, so a restore would not bring it back as it is.
            description: The follower's /healthz and its log name it.
    - name: capi-move-cronjob
      rules:
        - alert: ClusterAPIScheduledBackupIsOld
          expr: >-
            time() - kube_cronjob_status_last_successful_time{namespace="capi-move", cronjob="backup"} > 7200
            or absent(kube_cronjob_status_last_successful_time{namespace="capi-move", cronjob="backup"})
          for: 75m
          labels: {severity: critical}
          annotations:
            summary: The hourly backup of Cluster API objects has not succeeded for three hours, or never has.
            description: The log of the CronJob's last pod gives the cause.
