- kind: TalosControlPlane
  replaces: LabControlPlane
  spec:
    version: v1.34.0
    controlPlaneConfig: {controlplane: {generateType: controlplane}}
    infrastructureTemplate: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: LabMachineTemplate, name: small}
- kind: TalosConfig
  metadata: {name: alpha-cp, ownerReferences: [{kind: Machine, name: alpha-cp}]}
  spec: {generateType: controlplane}
- {kind: Secret, metadata: {name: alpha-talos, ownerReferences: [{kind: Cluster, name: alpha}]}}
