# Stores each change to any Cluster in a repository, encrypted. See docs/repositories.md.
# Before you apply it: put in the image from Dockerfile, the repository's URL and your age public key, and add
# your providers' API groups to the role. Put the bucket's credentials, such as AWS_ACCESS_KEY_ID, in a Secret
# called `bucket`, unless the service account has an identity in your cloud.
apiVersion: v1
kind: Namespace
metadata:
  name: capi-move
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: follower, namespace: capi-move}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capi-move-follower
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list]}
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [get, list, watch]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list, watch]}
  - apiGroups:
      - cluster.x-k8s.io
      - addons.cluster.x-k8s.io
      - bootstrap.cluster.x-k8s.io
      - clusterctl.cluster.x-k8s.io
      - controlplane.cluster.x-k8s.io
      - infrastructure.cluster.x-k8s.io
      - ipam.cluster.x-k8s.io
      - runtime.cluster.x-k8s.io
    resources: ["*"]
    verbs: [list, watch]
  # To name what a Cluster owns and no backup has, and to go on by namespace when one cannot be read.
  - {apiGroups: ["*"], resources: ["*"], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capi-move-follower
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capi-move-follower}
subjects: [{kind: ServiceAccount, name: follower, namespace: capi-move}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: follower, namespace: capi-move}
spec:
  replicas: 1
  selector: {matchLabels: {app.kubernetes.io/name: capi-move-follower}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: capi-move-follower}
    spec:
      serviceAccountName: follower
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: follower
          image: ${IMAGE}
          args:
            - backup
            - --follow
            - --all-namespaces
            - --repo=${REPOSITORY}
            - --recipient=${RECIPIENT}
            - --keep-last=50
            - --keep-hourly=24
            - --keep-daily=14
            - --keep-weekly=8
            - --keep-deleted=60d
            - --metrics-address=0.0.0.0:8080
          envFrom: [{secretRef: {name: bucket, optional: true}}]
          ports: [{name: metrics, containerPort: 8080}]
          # No liveness probe on this: a restart mends no outage, and loses what is waiting to be stored.
          readinessProbe: {httpGet: {path: /healthz, port: metrics}}
          resources: {requests: {cpu: 100m, memory: 192Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
