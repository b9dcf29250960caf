# For the Prometheus Operator. A Prometheus inside the management cluster is lost with it, so have
# something outside notice when that one falls silent.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: capi-move
resources: [alerts.yaml]
