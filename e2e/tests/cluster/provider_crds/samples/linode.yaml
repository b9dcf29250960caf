- kind: LinodeCluster
  replaces: LabCluster
  spec: {region: nl-ams, credentialsRef: {name: token}, vpcRef: {name: private}}
- {kind: LinodeMachine, replaces: LabMachine, spec: {region: nl-ams, type: g6-standard-2, firewallRef: {name: edge}}}
- {kind: LinodeVPC, metadata: {name: private}, spec: {region: nl-ams}}
- {kind: LinodeFirewall, metadata: {name: edge}, spec: {enabled: true, credentialsRef: {name: firewall-token}}}
- {kind: Secret, fate: kept, metadata: {name: token}}
- {kind: Secret, fate: kept, metadata: {name: firewall-token}}
- {kind: Secret, fate: unrelated, metadata: {name: private}}
