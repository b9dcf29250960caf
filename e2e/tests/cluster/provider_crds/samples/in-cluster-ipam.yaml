- {kind: InClusterIPPool, metadata: {name: nodes}, spec: {addresses: [192.0.2.10-192.0.2.20], prefix: 24}}
- kind: IPAddressClaim
  metadata: {name: alpha-cp, ownerReferences: [{kind: LabMachine, name: alpha-cp}]}
  spec: {poolRef: {apiGroup: ipam.cluster.x-k8s.io, kind: InClusterIPPool, name: nodes}}
