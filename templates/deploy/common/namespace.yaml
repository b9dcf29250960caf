# Each kustomization's `namespace` renames it.
apiVersion: v1
kind: Namespace
metadata:
  name: capi-move
  labels:
    pod-security.kubernetes.io/enforce: restricted
    # Enforcing refuses only the pods, later. This has `kubectl apply` say so at once.
    pod-security.kubernetes.io/warn: restricted
