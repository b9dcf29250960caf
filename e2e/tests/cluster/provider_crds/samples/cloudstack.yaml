- kind: CloudStackCluster
  replaces: LabCluster
  spec:
    controlPlaneEndpoint: {host: alpha.test, port: 6443}
    failureDomains:
      - {name: north, zone: {name: zone, network: {name: guests}}, acsEndpoint: {name: cloud, namespace: "${NAMESPACE}"}}
      - {name: south, zone: {name: zone, network: {name: guests}}, acsEndpoint: {name: south, namespace: "${FAR}"}}
- {kind: CloudStackMachine, replaces: LabMachine, spec: {offering: {name: large}, template: {name: ubuntu}}}
- {kind: Secret, fate: kept, metadata: {name: cloud}}
- {kind: Secret, fate: kept, metadata: {name: south, namespace: "${FAR}"}}
- {kind: Secret, fate: unrelated, metadata: {name: south}}
- {kind: Secret, fate: unrelated, metadata: {name: guests}}
- {kind: Secret, fate: unrelated, metadata: {name: ubuntu}}
