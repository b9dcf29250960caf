- kind: HetznerCluster
  replaces: LabCluster
  spec:
    controlPlaneRegions: [fsn1]
    hetznerSecretRef: {name: hetzner, key: {hcloudToken: token}}
    sshKeys:
      hcloud: [{name: admin}]
      robotRescueSecretRef: {name: rescue, key: {name: key-name, privateKey: private, publicKey: public}}
- kind: HetznerBareMetalMachine
  replaces: LabMachine
  spec: {installImage: {image: {path: /images/ubuntu}, partitions: [{fileSystem: ext4, mount: /, size: all}]}}
- kind: HetznerBareMetalHost
  metadata: {name: in-use, ownerReferences: [{kind: HetznerBareMetalMachine, name: alpha-cp}]}
  spec: {serverID: 1, consumerRef: {kind: HetznerBareMetalMachine, name: alpha-cp, namespace: "${NAMESPACE}"}}
- {kind: HetznerBareMetalHost, fate: named, metadata: {name: spare}, spec: {serverID: 2}}
- {kind: Secret, fate: kept, metadata: {name: hetzner}}
- {kind: Secret, fate: kept, metadata: {name: rescue}}
- {kind: Secret, fate: unrelated, metadata: {name: admin}}
