# Rehearses a restore each day. It has the private key, so keep it out of the cluster that is backed up.
# It needs the Secrets `settings`, with CAPI_MOVE_REPO, and `identity`, with key.txt. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: capi-move-drill
resources: [cronjob.yaml]
components: [../common]
