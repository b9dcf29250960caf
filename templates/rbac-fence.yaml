# Optional, beside rbac.yaml and on both sides: lets the user ${USER} raise the fence, which keeps
# controllers from putting a finalizer back on an object that is being removed. Without it a move
# warns, and stops at a controller that ignores the pause. See docs/rbac.md.
#
# Whoever has this role can deny any write in the cluster, and remove other admission policies.
# Bind it for the move, and take it away afterwards.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capi-move-fence-${USER}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [get, list, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capi-move-fence-${USER}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "capi-move-fence-${USER}"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "${USER}"}]
