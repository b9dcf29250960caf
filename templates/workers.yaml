# A worker for cluster.yaml, and its health check.
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: ${CLUSTER}-workers
  labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER}"}
  finalizers: [cluster.x-k8s.io/machinedeployment]
  ownerReferences: [{kind: Cluster, name: "${CLUSTER}"}]
spec: {clusterName: "${CLUSTER}", replicas: 1}
status:
  replicas: 1
  conditions: [{type: Paused, status: "False"}]
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineSet
metadata:
  name: ${CLUSTER}-workers
  labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER}"}
  finalizers: [cluster.x-k8s.io/machineset]
  ownerReferences: [{kind: MachineDeployment, name: "${CLUSTER}-workers", controller: true}]
spec: {clusterName: "${CLUSTER}", replicas: 1}
status:
  replicas: 1
  conditions: [{type: Paused, status: "False"}]
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Machine
metadata:
  name: ${CLUSTER}-worker
  labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER}"}
  finalizers: [machine.cluster.x-k8s.io]
  ownerReferences: [{kind: MachineSet, name: "${CLUSTER}-workers", controller: true}]
spec:
  clusterName: ${CLUSTER}
  providerID: lab://${CLUSTER}-worker
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: LabMachine, name: "${CLUSTER}-worker"}
status:
  nodeRef: {name: "${CLUSTER}-worker"}
  conditions: [{type: Paused, status: "False"}]
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: LabMachine
metadata:
  name: ${CLUSTER}-worker
  labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER}"}
  finalizers: [infrastructure.cluster.x-k8s.io/server]
  ownerReferences: [{kind: Machine, name: "${CLUSTER}-worker", controller: true}]
spec:
  cores: 8
status:
  conditions: [{type: Paused, status: "False"}]
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata:
  name: ${CLUSTER}-workers
  labels: {cluster.x-k8s.io/cluster-name: "${CLUSTER}"}
  ownerReferences: [{kind: Cluster, name: "${CLUSTER}"}]
spec: {clusterName: "${CLUSTER}"}
status:
  conditions: [{type: Paused, status: "False"}]
