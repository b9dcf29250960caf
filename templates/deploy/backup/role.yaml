apiVersion: v1
kind: ServiceAccount
metadata: {name: backup}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: capi-move-backup}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capi-move-backup}
subjects: [{kind: ServiceAccount, name: backup}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: capi-move-backup}
rules:
  # In the API groups that ../common/kustomization.yaml lists.
  - {resources: ["*"], verbs: [get, list]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [get, list]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list]}
  # To name what a Cluster owns and no backup has, and to go on by namespace when one cannot be read.
  - {apiGroups: ["*"], resources: ["*"], verbs: [list]}
