# It has no role. It is there to be given an identity in your cloud, for the bucket.
apiVersion: v1
kind: ServiceAccount
metadata: {name: drill}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: drill}
spec:
  # Half an hour after an hourly backup has begun, so that it has ended and is well within --max-age.
  schedule: "47 3 * * *"
  jobTemplate:
    spec:
      # A second try that passes would hide the first.
      backoffLimit: 0
      template:
        spec:
          serviceAccountName: drill
          automountServiceAccountToken: false
          containers:
            - name: capi-move
              image: capi-move-drill
              args: [drill, --local, --max-age=1h]
              env: [{name: CAPI_MOVE_IDENTITY, value: /etc/capi-move/key.txt}]
              volumeMounts:
                - {name: identity, mountPath: /etc/capi-move, readOnly: true}
                - {name: temporary, mountPath: /tmp}
              # Most of it is for the API server that the drill starts.
              resources: {requests: {cpu: 500m, memory: 1Gi}}
          volumes:
            - {name: identity, secret: {secretName: identity}}
            - {name: temporary, emptyDir: {}}
