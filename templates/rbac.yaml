# The least that a move of the namespace ${NAMESPACE} needs, for the user ${USER}. Apply it to
# both sides, with your providers' API groups in place of the lab's. See docs/rbac.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capi-move-${USER}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list]}
  - {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [list]}
  - {apiGroups: [clusterctl.cluster.x-k8s.io], resources: [providers], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capi-move-${USER}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "capi-move-${USER}"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "${USER}"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: capi-move-${USER}
  namespace: ${NAMESPACE}
rules:
  # The source needs create and update only on ConfigMaps, for the journal.
  - apiGroups:
      - cluster.x-k8s.io
      - addons.cluster.x-k8s.io
      - bootstrap.cluster.x-k8s.io
      - controlplane.cluster.x-k8s.io
      - infrastructure.cluster.x-k8s.io
      - ipam.cluster.x-k8s.io
    resources: ["*"]
    verbs: [get, list, create, update, patch, delete]
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [get, list, create, update, patch, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, update, patch, delete]}
  # Only for the Event that a move leaves on each Cluster.
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: capi-move-${USER}
  namespace: ${NAMESPACE}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "capi-move-${USER}"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "${USER}"}]
