- kind: ProxmoxCluster
  replaces: LabCluster
  spec:
    dnsServers: [192.0.2.1]
    ipv4Config: {addresses: [192.0.2.10-192.0.2.20], prefix: 24, gateway: 192.0.2.1}
    credentialsRef: {name: token}
- kind: ProxmoxMachine
  replaces: LabMachine
  spec: {sourceNode: one, templateID: 100, network: {networkDevices: [{name: net0, bridge: vmbr0}]}}
- kind: InClusterIPPool
  metadata: {name: alpha-v4, ownerReferences: [{kind: ProxmoxCluster, name: alpha}]}
  spec: {addresses: [192.0.2.10-192.0.2.20], prefix: 24}
- {kind: Secret, fate: kept, metadata: {name: token}}
