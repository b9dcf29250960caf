# An hourly, encrypted backup of every namespace to a repository. See docs/repositories.md.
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
metadata: {name: backup, namespace: capi-move}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capi-move-backup
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [get, list]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list]}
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
    verbs: [get, list]
  # To name what a Cluster owns and no backup has, and to go on by namespace when one cannot be read.
  - {apiGroups: ["*"], resources: ["*"], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capi-move-backup
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capi-move-backup}
subjects: [{kind: ServiceAccount, name: backup, namespace: capi-move}]
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: backup, namespace: capi-move}
spec:
  schedule: "17 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 1800
      backoffLimit: 2
      template:
        spec:
          serviceAccountName: backup
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: backup
              image: ${IMAGE}
              args:
                - backup
                - --all-namespaces
                # A pod that is killed would leave Clusters paused until the next run.
                - --no-pause
                - --repo=${REPOSITORY}
                - --recipient=${RECIPIENT}
                - --keep-hourly=24
                - --keep-daily=14
                - --keep-weekly=8
                - --keep-deleted=60d
              envFrom: [{secretRef: {name: bucket, optional: true}}]
              securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
