- kind: AzureCluster
  replaces: LabCluster
  spec:
    location: westeurope
    identityRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta1, kind: AzureClusterIdentity, name: principal}
- {kind: AzureMachine, replaces: LabMachine, spec: {vmSize: Standard_D2s_v3, osDisk: {osType: Linux}}}
- kind: AzureClusterIdentity
  fate: kept
  metadata: {name: principal}
  spec: {type: ServicePrincipal, clientID: c, tenantID: t, clientSecret: {name: password, namespace: "${FAR}"}}
- {kind: Secret, fate: kept, metadata: {name: password, namespace: "${FAR}"}}
