apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: backup}
spec:
  groups:
    - name: capi-move-backup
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
