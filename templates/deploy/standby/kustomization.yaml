# For the standby management cluster: keeps a paused copy of each Cluster in the repository.
# It needs the Secrets `settings`, with CAPI_MOVE_REPO, and `identity`, with key.txt. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: capi-move-standby
resources: [role.yaml, deployment.yaml]
components: [../common]
