- kind: GCPCluster
  replaces: LabCluster
  spec: {project: shop, region: europe-west4, credentialsRef: {name: account, namespace: "${NAMESPACE}"}}
- {kind: GCPMachine, replaces: LabMachine, spec: {instanceType: n2-standard-2}}
- {kind: Secret, fate: kept, metadata: {name: account}}
- {kind: Secret, fate: unrelated, metadata: {name: shop}}
# GKE has scaled it, and has left its spec alone.
- kind: MachinePool
  metadata: {name: alpha-pool, ownerReferences: [{kind: Cluster, name: alpha}]}
  spec: {clusterName: alpha, replicas: 3}
  status: {replicas: 5}
- kind: GCPManagedMachinePool
  metadata: {name: alpha-pool, ownerReferences: [{kind: MachinePool, name: alpha-pool}]}
  spec: {scaling: {minCount: 1, maxCount: 9}}
  status: {ready: true, replicas: 5}
