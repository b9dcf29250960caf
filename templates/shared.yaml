# What the clusters of a namespace share. In these templates the lab fills in each owner's
# apiVersion and UID, and writes the status that controllers would have.
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: small
spec:
  controlPlane:
    machineInfrastructure:
      templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: LabMachineTemplate, name: small}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: LabMachineTemplate
metadata:
  name: small
  ownerReferences: [{kind: ClusterClass, name: small}]
spec:
  template: {spec: {cores: 2}}
---
apiVersion: addons.cluster.x-k8s.io/v1beta2
kind: ClusterResourceSet
metadata:
  name: network
  finalizers: [addons.cluster.x-k8s.io]
spec:
  clusterSelector: {matchLabels: {network: flat}}
  resources: [{kind: ConfigMap, name: network}]
status:
  conditions: [{type: Paused, status: "False"}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: network
  ownerReferences: [{kind: ClusterResourceSet, name: network}]
data:
  manifest.yaml: "# the network plugin"
