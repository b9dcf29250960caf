- {kind: ByoCluster, replaces: LabCluster, spec: {bundleLookupBaseRegistry: registry.test/bundles}}
- kind: ByoMachine
  replaces: LabMachine
  spec:
    installerRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta1, kind: K8sInstallerConfigTemplate, name: installer}
- kind: K8sInstallerConfigTemplate
  fate: kept
  metadata: {name: installer}
  spec: {template: {spec: {bundleRepo: registry.test/bundles, bundleType: k8s}}}
- {kind: ByoHost, fate: named, metadata: {name: in-use, labels: {cluster.x-k8s.io/cluster-name: alpha}}, spec: {}}
- {kind: ByoHost, fate: named, metadata: {name: spare}, spec: {}}
