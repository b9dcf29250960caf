- kind: NutanixCluster
  replaces: LabCluster
  spec:
    controlPlaneFailureDomains: [{name: north}]
    prismCentral:
      address: prism.test
      port: 9440
      credentialRef: {kind: Secret, name: prism}
      additionalTrustBundle: {kind: ConfigMap, name: trust, namespace: "${NAMESPACE}"}
- kind: NutanixMachine
  replaces: LabMachine
  spec: {memorySize: 4Gi, systemDiskSize: 40Gi, vcpuSockets: 2, vcpusPerSocket: 1, image: {type: name, name: ubuntu}}
- kind: NutanixFailureDomain
  metadata: {name: north}
  spec: {prismElementCluster: {type: name, name: one}, subnets: [{type: name, name: guests}]}
- {kind: Secret, fate: kept, metadata: {name: prism}}
- {kind: ConfigMap, fate: kept, metadata: {name: trust}}
