- kind: AWSCluster
  replaces: LabCluster
  spec: {region: eu-west-1, sshKeyName: default, identityRef: {kind: AWSClusterStaticIdentity, name: account}}
- {kind: AWSMachine, replaces: LabMachine, spec: {instanceType: t3.large, cloudInit: {secretPrefix: aws.cluster.x-k8s.io/a}}}
# Its controller reports on the pause only once.
- kind: AWSMachineTemplate
  metadata: {name: alpha-workers, ownerReferences: [{kind: Cluster, name: alpha}]}
  spec: {template: {spec: {instanceType: t3.large}}}
  status:
    conditions: [{type: Paused, status: "False", reason: NotPaused, lastTransitionTime: "2026-01-01T00:00:00Z"}]
- {kind: AWSClusterStaticIdentity, fate: kept, metadata: {name: account}, spec: {secretRef: aws-keys}}
# The provider is not in capa-system, and there is no inventory to say where it is.
- {kind: Secret, fate: kept, metadata: {name: aws-keys, namespace: "${FAR}"}}
- {kind: Secret, fate: unrelated, metadata: {name: default}}
