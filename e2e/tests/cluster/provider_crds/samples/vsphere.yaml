- kind: VSphereCluster
  replaces: LabCluster
  spec: {server: vcenter.test, identityRef: {kind: VSphereClusterIdentity, name: vcenter}}
- {kind: VSphereMachine, replaces: LabMachine, spec: {template: ubuntu, network: {devices: [{networkName: guests}]}}}
- kind: VSphereVM
  metadata: {name: alpha-cp, ownerReferences: [{kind: VSphereMachine, name: alpha-cp}]}
  spec: {template: ubuntu, biosUUID: "1", network: {devices: [{networkName: guests}]}}
- {kind: VSphereClusterIdentity, fate: kept, metadata: {name: vcenter}, spec: {secretName: vcenter}}
- kind: Secret
  fate: kept
  metadata: {name: vcenter, namespace: "${FAR}", ownerReferences: [{kind: VSphereClusterIdentity, name: vcenter}]}
- {kind: Secret, fate: unrelated, metadata: {name: vcenter}}
- {kind: Secret, fate: unrelated, metadata: {name: ubuntu}}
