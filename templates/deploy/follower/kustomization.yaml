# For the management cluster: stores each change to any Cluster in a repository, encrypted.
# It needs the Secret `settings`, with CAPI_MOVE_REPO and CAPI_MOVE_RECIPIENT. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: capi-move
resources: [role.yaml, deployment.yaml]
components: [../common]
