apiVersion: batch/v1
kind: CronJob
metadata: {name: backup}
spec:
  schedule: "17 * * * *"
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          serviceAccountName: backup
          containers:
            - name: capi-move
              image: capi-move
              args:
                - backup
                - --all-namespaces
                # A pod that is killed would leave Clusters paused until the next run.
                - --no-pause
                - --keep-hourly=24
                - --keep-daily=14
                - --keep-weekly=8
                - --keep-deleted=60d
              resources: {requests: {cpu: 100m, memory: 192Mi}}
