apiVersion: v1
kind: ServiceAccount
metadata: {name: standby}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: capi-move-standby}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: capi-move-standby}
subjects: [{kind: ServiceAccount, name: standby}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: capi-move-standby}
rules:
  # In the API groups that ../common/kustomization.yaml lists.
  - {resources: ["*"], verbs: [get, list, watch, create, update, patch, delete]}
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [get, list, watch, create, update, patch, delete]
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, create, delete]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, update, patch, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # To see that the providers' webhooks are ready.
  - {apiGroups: [""], resources: [services], verbs: [get]}
  # For that too, and to see that a namespace is empty before it is deleted.
  - {apiGroups: ["*"], resources: ["*"], verbs: [list]}
  # The fence, as in templates/rbac-fence.yaml. Whoever has this can deny any write in the cluster.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [get, list, create, update, delete]
