- kind: OCICluster
  replaces: LabCluster
  spec:
    identityRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: OCIClusterIdentity, name: user}
    clientOverrides: {certOverride: {name: authority, namespace: "${NAMESPACE}"}}
- {kind: OCIMachine, replaces: LabMachine, spec: {shape: VM.Standard.E4.Flex}}
- kind: OCIClusterIdentity
  fate: kept
  metadata: {name: user}
  spec: {type: UserPrincipal, principalSecret: {name: principal, namespace: "${NAMESPACE}"}}
- {kind: Secret, fate: kept, metadata: {name: principal}}
- {kind: Secret, fate: kept, metadata: {name: authority}}
