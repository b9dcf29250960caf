- kind: KubevirtCluster
  replaces: LabCluster
  spec: {infraClusterSecretRef: {apiVersion: v1, kind: Secret, name: hosting, namespace: "${NAMESPACE}"}}
- {kind: KubevirtMachine, replaces: LabMachine, spec: {providerID: "kubevirt://alpha-cp"}}
- {kind: Secret, fate: kept, metadata: {name: hosting}}
