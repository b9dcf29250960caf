apiVersion: apps/v1
kind: Deployment
metadata: {name: standby}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: capi-move-standby}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: capi-move-standby}
    spec:
      serviceAccountName: standby
      containers:
        - name: capi-move
          image: capi-move
          args: [restore, --hold, --follow, "--metrics-address=0.0.0.0:8080"]
          env: [{name: CAPI_MOVE_IDENTITY, value: /etc/capi-move/key.txt}]
          volumeMounts: [{name: identity, mountPath: /etc/capi-move, readOnly: true}]
          resources: {requests: {cpu: 100m, memory: 256Mi}}
      volumes:
        - {name: identity, secret: {secretName: identity}}
