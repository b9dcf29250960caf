# A running cluster with one control-plane Machine. It needs shared.yaml.
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: ${CLUSTER}
  labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER}", network: flat}
  finalizers: [cluster.cluster.x-k8s.io]
spec:
  topology: {classRef: {name: small}, version: v1.34.0}
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: LabCluster, name: "${CLUSTER}"}
  controlPlaneRef: {apiGroup: controlplane.cluster.x-k8s.io, kind: LabControlPlane, name: "${CLUSTER}"}
status:
  phase: Provisioned
  initialization: {infrastructureProvisioned: true, controlPlaneInitialized: true}
  conditions: [{type: ControlPlaneInitialized, status: "True"}, {type: Paused, status: "False"}]
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: LabCluster
metadata:
  name: ${CLUSTER}
  labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER}"}
  finalizers: [infrastructure.cluster.x-k8s.io/network]
  ownerReferences: [{kind: Cluster, name: "${CLUSTER}", controller: true, blockOwnerDeletion: true}]
spec:
  rack: a
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: LabControlPlane
metadata:
  name: ${CLUSTER}
  labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER}"}
  ownerReferences: [{kind: Cluster, name: "${CLUSTER}", controller: true}]
spec:
  replicas: 1
status:
  replicas: 1
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Machine
metadata:
  name: ${CLUSTER}-cp
  labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER}"}
  finalizers: [machine.cluster.x-k8s.io]
  ownerReferences: [{kind: LabControlPlane, name: "${CLUSTER}", controller: true}]
spec:
  clusterName: ${CLUSTER}
  providerID: lab://${CLUSTER}-cp
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: LabMachine, name: "${CLUSTER}-cp"}
status:
  nodeRef: {name: "${CLUSTER}-cp"}
  conditions: [{type: Paused, status: "False"}]
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: LabMachine
metadata:
  name: ${CLUSTER}-cp
  labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER}"}
  annotations: {lab.test/keep-disks: "true"}
  finalizers: [infrastructure.cluster.x-k8s.io/server]
  ownerReferences: [{kind: Machine, name: "${CLUSTER}-cp", controller: true}]
spec:
  cores: 2
status:
  conditions: [{type: Paused, status: "False"}]
---
apiVersion: v1
kind: Secret
metadata:
  name: ${CLUSTER}-kubeconfig
  labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER}"}
  ownerReferences: [{kind: LabControlPlane, name: "${CLUSTER}", controller: true}]
type: cluster.x-k8s.io/secret
stringData: {value: not a real kubeconfig}
---
# Brought by the user, so it has no owner and moves by its name.
apiVersion: v1
kind: Secret
metadata:
  name: ${CLUSTER}-ca
stringData: {tls.key: not a real key}
---
apiVersion: addons.cluster.x-k8s.io/v1beta2
kind: ClusterResourceSetBinding
metadata:
  name: ${CLUSTER}
  ownerReferences: [{kind: ClusterResourceSet, name: network}]
spec:
  clusterName: ${CLUSTER}
  bindings: [{clusterResourceSetName: network, resources: [{kind: ConfigMap, name: network, applied: true}]}]
