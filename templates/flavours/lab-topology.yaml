# A ClusterClass and a cluster of that class, for the stand-in provider of the e2e.
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: DevClusterTemplate
metadata:
  name: lab
spec:
  template:
    spec:
      backend:
        ${LAB_BACKEND}: {}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: LabControlPlaneTemplate
metadata:
  name: lab
spec:
  template: {spec: {}}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: LabMachineTemplate
metadata:
  name: lab-control-plane
spec:
  template: {spec: {cores: 2}}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
kind: LabMachineTemplate
metadata:
  name: lab-worker
spec:
  template: {spec: {cores: 8}}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: lab
spec:
  infrastructure:
    templateRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
      kind: DevClusterTemplate
      name: lab
  controlPlane:
    templateRef:
      apiVersion: controlplane.cluster.x-k8s.io/v1beta2
      kind: LabControlPlaneTemplate
      name: lab
    machineInfrastructure:
      templateRef:
        apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
        kind: LabMachineTemplate
        name: lab-control-plane
  workers:
    machineDeployments:
      - class: worker
        infrastructure:
          templateRef:
            apiVersion: infrastructure.cluster.x-k8s.io/v1beta2
            kind: LabMachineTemplate
            name: lab-worker
        healthCheck:
          checks: {nodeStartupTimeoutSeconds: 600}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: ${CLUSTER_NAME}
spec:
  topology:
    classRef: {name: lab}
    version: v1.34.0
    controlPlane: {replicas: 1}
    workers:
      machineDeployments:
        - {class: worker, name: workers, replicas: 1}
