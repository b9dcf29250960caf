# For the management cluster, in place of the follower: an hourly, encrypted backup of every namespace.
# It needs the Secret `settings`, with CAPI_MOVE_REPO and CAPI_MOVE_RECIPIENT. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: capi-move
resources: [role.yaml, cronjob.yaml]
components: [../common]
