- kind: RKE2ControlPlane
  replaces: LabControlPlane
  spec:
    version: v1.34.0+rke2r1
    rolloutStrategy: {type: RollingUpdate}
    manifestsConfigMapReference: {name: manifests}
    files:
      - {path: /etc/one, contentFrom: {configMap: {name: file-map, key: one}}}
      - {path: /etc/two, contentFrom: {secret: {name: file-secret, key: two}}}
    agentConfig: {resolvConf: {name: resolver}, imageCredentialProviderConfigMap: {name: plugins}}
    privateRegistriesConfig:
      configs:
        "registry.test:5000/team": {authSecret: {name: registry}, tls: {tlsConfigSecret: {name: registry-tls}}}
    serverConfig:
      auditPolicySecret: {name: audit, namespace: "${NAMESPACE}"}
      cloudProviderConfigMap: {name: cloud, namespace: "${FAR}"}
      externalDatastoreSecret: {name: datastore}
      secretsEncryption: {encryptionKeySecret: {name: encryption}}
      etcd:
        backupConfig:
          s3: {endpoint: s3.test, s3CredentialSecret: {name: bucket}, endpointCAsecret: {name: bucket-authority}}
- {kind: RKE2Config, metadata: {name: alpha-cp, ownerReferences: [{kind: Machine, name: alpha-cp}]}, spec: {}}
- {kind: ConfigMap, fate: kept, metadata: {name: manifests}}
- {kind: ConfigMap, fate: kept, metadata: {name: file-map}}
- {kind: ConfigMap, fate: kept, metadata: {name: resolver}}
- {kind: ConfigMap, fate: kept, metadata: {name: plugins}}
- {kind: ConfigMap, fate: kept, metadata: {name: cloud, namespace: "${FAR}"}}
- {kind: Secret, fate: kept, metadata: {name: file-secret}}
- {kind: Secret, fate: kept, metadata: {name: registry}}
- {kind: Secret, fate: kept, metadata: {name: registry-tls}}
- {kind: Secret, fate: kept, metadata: {name: audit}}
- {kind: Secret, fate: kept, metadata: {name: datastore}}
- {kind: Secret, fate: kept, metadata: {name: encryption}}
- {kind: Secret, fate: kept, metadata: {name: bucket}}
- {kind: Secret, fate: kept, metadata: {name: bucket-authority}}
