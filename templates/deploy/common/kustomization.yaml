# What the four kustomizations beside this one share. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [namespace.yaml]
# To pull from your registry, give each of these a `newName`.
images:
  - {name: capi-move, newTag: 0.2.0}
  - {name: capi-move-drill, newTag: 0.2.0}
patches:
  - {target: {kind: Deployment}, path: deployment.yaml}
  - {target: {kind: CronJob}, path: cronjob.yaml}
  # The first rule of each role is for these API groups. Add those of your providers, such as metal3.io.
  - target: {kind: ClusterRole}
    patch: |
      - op: add
        path: /rules/0/apiGroups
        value:
          - cluster.x-k8s.io
          - addons.cluster.x-k8s.io
          - bootstrap.cluster.x-k8s.io
          - clusterctl.cluster.x-k8s.io
          - controlplane.cluster.x-k8s.io
          - infrastructure.cluster.x-k8s.io
          - ipam.cluster.x-k8s.io
          - runtime.cluster.x-k8s.io
