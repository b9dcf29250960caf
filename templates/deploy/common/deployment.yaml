apiVersion: apps/v1
kind: Deployment
metadata: {name: each}
spec:
  replicas: 1
  # A rolling update would run two, and go on doing so for as long as a gap keeps the new one unready.
  strategy: {type: Recreate}
  template:
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: capi-move
          envFrom: [{secretRef: {name: settings}}]
          ports: [{name: metrics, containerPort: 8080}]
          readinessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5}
          # Not /healthz: a restart mends no outage, and loses the work that is waiting for its end.
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
