- kind: DockerCluster
  replaces: LabCluster
  spec: {loadBalancer: {customHAProxyConfigTemplateRef: {name: proxy}}}
- {kind: DockerMachine, replaces: LabMachine, spec: {customImage: "node:dev"}}
- {kind: ConfigMap, fate: kept, metadata: {name: proxy}}
# With no MachineDeployment, nothing ever calls its Machines up to date.
- kind: MachineSet
  metadata: {name: alpha-bare, ownerReferences: [{kind: Cluster, name: alpha}]}
  spec: {clusterName: alpha, replicas: 2}
  status: {replicas: 2, upToDateReplicas: 0}
