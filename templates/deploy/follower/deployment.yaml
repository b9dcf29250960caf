# When a lost management cluster returns, its controllers act on Clusters that run elsewhere by now, until
# the follower has paused those. So it is scheduled before any other pod but the system's own.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: capi-move-follower}
# The highest that is allowed. Some clusters keep the system's classes for kube-system.
value: 1000000000
description: Starts capi-move's follower before the controllers of Cluster API.
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: follower}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: capi-move-follower}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: capi-move-follower}
    spec:
      serviceAccountName: follower
      priorityClassName: capi-move-follower
      tolerations:
        # These nodes may be the first to return, or the only ones.
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
        - {key: CriticalAddonsOnly, operator: Exists}
        # It leaves a node that stays down well before other pods do, which wait for 300 s.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
      containers:
        - name: capi-move
          image: capi-move
          # The registry may be part of the outage.
          imagePullPolicy: IfNotPresent
          args:
            - backup
            - --follow
            - --all-namespaces
            - --keep-within=24h
            - --keep-last=50
            - --keep-hourly=24
            - --keep-daily=14
            - --keep-weekly=8
            - --keep-deleted=60d
            - --metrics-address=0.0.0.0:8080
          resources: {requests: {cpu: 100m, memory: 192Mi}}
