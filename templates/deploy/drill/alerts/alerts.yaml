apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: drill}
spec:
  groups:
    - name: capi-move-drill
      rules:
        - alert: ClusterAPIDrillHasNotPassed
          # Until the first drill has passed, the day counts from when the CronJob was made.
          expr: >-
            time() - (
            max(kube_cronjob_status_last_successful_time{namespace="capi-move-drill", cronjob="drill"})
            or max(kube_cronjob_created{namespace="capi-move-drill", cronjob="drill"})
            ) > 24 * 3600
            or absent(kube_cronjob_created{namespace="capi-move-drill", cronjob="drill"})
          for: 1h
          labels: {severity: warning}
          annotations:
            summary: No drill has passed for over a day, so the backup is not known to restore.
            description: The log of the CronJob's last pod gives the cause.
