- {kind: OpenStackCluster, replaces: LabCluster, spec: {identityRef: {name: clouds, cloudName: openstack}}}
- kind: OpenStackMachine
  replaces: LabMachine
  spec: {flavor: {filter: {name: large}}, image: {filter: {name: ubuntu}}, sshKeyName: admin}
- {kind: Secret, fate: kept, metadata: {name: clouds}}
- {kind: Secret, fate: unrelated, metadata: {name: admin}}
