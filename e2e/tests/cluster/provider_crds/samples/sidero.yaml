- {kind: MetalCluster, replaces: LabCluster, spec: {controlPlaneEndpoint: {host: alpha.test, port: 6443}}}
- kind: MetalMachine
  replaces: LabMachine
  spec:
    serverClassRef: {apiVersion: metal.sidero.dev/v1alpha2, kind: ServerClass, name: any}
    serverRef: {kind: Server, name: one}
- {kind: ServerClass, fate: kept, metadata: {name: any}, spec: {}}
- kind: Server
  fate: kept
  metadata: {name: one}
  spec:
    accepted: true
    bmc: {endpoint: bmc.test, passFrom: {secretKeyRef: {name: one-bmc, namespace: "${FAR}", key: pass}}}
- kind: ServerBinding
  fate: kept
  metadata: {name: one}
  spec: {metalMachineRef: {kind: MetalMachine, name: alpha-cp, namespace: "${NAMESPACE}"}}
- {kind: Secret, fate: kept, metadata: {name: one-bmc, namespace: "${FAR}"}}
