apiVersion: v1
kind: ServiceAccount
metadata: {name: follower}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: capi-move-follower}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capi-move-follower}
subjects: [{kind: ServiceAccount, name: follower}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: capi-move-follower}
rules:
  # In the API groups that ../common/kustomization.yaml lists.
  - {resources: ["*"], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list]}
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [get, list, watch]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list, watch]}
  # To name what a Cluster owns and no backup has, and to go on by namespace when one cannot be read.
  - {apiGroups: ["*"], resources: ["*"], verbs: [list]}
  # Its only write: to pause a Cluster that a restore has claimed for another management cluster.
  - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [get, patch]}
