- {kind: Metal3Cluster, replaces: LabCluster, spec: {controlPlaneEndpoint: {host: alpha.test, port: 6443}}}
- kind: Metal3Machine
  replaces: LabMachine
  spec:
    image: {url: "http://images.test/ubuntu", checksum: "http://images.test/ubuntu.sum"}
    dataTemplate: {name: nodes}
    userData: {name: boot, namespace: "${NAMESPACE}"}
- {kind: Metal3DataTemplate, metadata: {name: nodes}, spec: {}}
# Its user has paused it, so the provider writes no annotation of its own.
- kind: BareMetalHost
  metadata:
    name: in-use
    annotations:
      baremetalhost.metal3.io/paused: ""
      baremetalhost.metal3.io/status: '{"provisioning":{"state":"provisioned"}}'
  spec:
    online: true
    bmc: {address: "redfish://bmc.test", credentialsName: bmc}
    consumerRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1beta2, kind: Metal3Machine, name: alpha-cp}
- {kind: BareMetalHost, metadata: {name: spare}, spec: {online: false}}
- {kind: Secret, fate: kept, metadata: {name: bmc}}
- {kind: Secret, fate: kept, metadata: {name: boot}}
