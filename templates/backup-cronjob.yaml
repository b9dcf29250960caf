# An hourly, encrypted backup of every namespace to a volume. See docs/backups.md.
# Before you apply it: put in an image that has capi-move and your age public key, and add your
# providers' API groups to the role.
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capi-move-backup
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capi-move-backup}
subjects: [{kind: ServiceAccount, name: backup, namespace: capi-move}]
---
# Its storage must outlive this cluster, or be copied elsewhere.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: backups, namespace: capi-move}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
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
          securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: backup
              image: ${IMAGE}
              command: [capi-move]
              # --no-pause, since a pod that is killed would leave Clusters paused until the next run.
              args: [backup, -A, --no-pause, --recipient, "${RECIPIENT}", /backups/fleet.tar.zst.age]
              securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
              volumeMounts: [{name: backups, mountPath: /backups}]
          volumes: [{name: backups, persistentVolumeClaim: {claimName: backups}}]
