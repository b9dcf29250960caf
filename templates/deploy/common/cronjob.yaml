apiVersion: batch/v1
kind: CronJob
metadata: {name: each}
spec:
  concurrencyPolicy: Forbid
  timeZone: Etc/UTC
  jobTemplate:
    spec:
      activeDeadlineSeconds: 1800
      template:
        spec:
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            fsGroup: 65532
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: capi-move
              envFrom: [{secretRef: {name: settings}}]
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
