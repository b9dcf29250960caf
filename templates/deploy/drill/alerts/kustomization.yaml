# For the Prometheus Operator, with kube-state-metrics.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: capi-move-drill
resources: [alerts.yaml]
