# Small stand-ins for Cluster API's CRDs and for one provider's, labelled as clusterctl does.
# They take any spec and status. They are for the lab: never apply them to a real cluster.
apiVersion: v1
kind: List
items:
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: clusters.cluster.x-k8s.io
      labels: &labels {clusterctl.cluster.x-k8s.io: ""}
    spec:
      group: cluster.x-k8s.io
      names: {kind: Cluster, plural: clusters}
      scope: Namespaced
      versions: &versions
        - name: v1beta2
          served: true
          storage: true
          subresources: {status: {}}
          schema:
            openAPIV3Schema:
              type: object
              properties:
                spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
                status: {type: object, x-kubernetes-preserve-unknown-fields: true}
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: clusterclasses.cluster.x-k8s.io
      labels: *labels
    spec:
      group: cluster.x-k8s.io
      names: {kind: ClusterClass, plural: clusterclasses}
      scope: Namespaced
      versions: *versions
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: machinedeployments.cluster.x-k8s.io
      labels: *labels
    spec:
      group: cluster.x-k8s.io
      names: {kind: MachineDeployment, plural: machinedeployments}
      scope: Namespaced
      versions: *versions
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: machinesets.cluster.x-k8s.io
      labels: *labels
    spec:
      group: cluster.x-k8s.io
      names: {kind: MachineSet, plural: machinesets}
      scope: Namespaced
      versions: *versions
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: machines.cluster.x-k8s.io
      labels: *labels
    spec:
      group: cluster.x-k8s.io
      names: {kind: Machine, plural: machines}
      scope: Namespaced
      versions: *versions
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: machinepools.cluster.x-k8s.io
      labels: *labels
    spec:
      group: cluster.x-k8s.io
      names: {kind: MachinePool, plural: machinepools}
      scope: Namespaced
      versions: *versions
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: machinehealthchecks.cluster.x-k8s.io
      labels: *labels
    spec:
      group: cluster.x-k8s.io
      names: {kind: MachineHealthCheck, plural: machinehealthchecks}
      scope: Namespaced
      versions: *versions
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: clusterresourcesets.addons.cluster.x-k8s.io
      labels: *labels
    spec:
      group: addons.cluster.x-k8s.io
      names: {kind: ClusterResourceSet, plural: clusterresourcesets}
      scope: Namespaced
      versions: *versions
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: clusterresourcesetbindings.addons.cluster.x-k8s.io
      labels: *labels
    spec:
      group: addons.cluster.x-k8s.io
      names: {kind: ClusterResourceSetBinding, plural: clusterresourcesetbindings}
      scope: Namespaced
      versions: *versions
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: labcontrolplanes.controlplane.cluster.x-k8s.io
      labels: *labels
    spec:
      group: controlplane.cluster.x-k8s.io
      names: {kind: LabControlPlane, plural: labcontrolplanes}
      scope: Namespaced
      versions: *versions
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: labclusters.infrastructure.cluster.x-k8s.io
      labels: *labels
    spec:
      group: infrastructure.cluster.x-k8s.io
      names: {kind: LabCluster, plural: labclusters}
      scope: Namespaced
      versions: *versions
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: labmachines.infrastructure.cluster.x-k8s.io
      labels: *labels
    spec:
      group: infrastructure.cluster.x-k8s.io
      names: {kind: LabMachine, plural: labmachines}
      scope: Namespaced
      versions: *versions
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      name: labmachinetemplates.infrastructure.cluster.x-k8s.io
      labels: *labels
    spec:
      group: infrastructure.cluster.x-k8s.io
      names: {kind: LabMachineTemplate, plural: labmachinetemplates}
      scope: Namespaced
      versions: *versions
