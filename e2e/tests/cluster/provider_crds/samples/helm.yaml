- kind: HelmChartProxy
  metadata: {name: cni}
  spec:
    chartName: cni
    repoURL: oci://registry.test/charts
    clusterSelector: {matchLabels: {network: flat}}
    credentials: {key: config.json, secret: {name: registry}}
    tlsConfig: {caSecret: {name: authority, namespace: "${NAMESPACE}"}}
- kind: HelmReleaseProxy
  metadata: {name: cni-alpha, ownerReferences: [{kind: HelmChartProxy, name: cni}]}
  spec:
    chartName: cni
    repoURL: oci://registry.test/charts
    clusterRef: {apiVersion: cluster.x-k8s.io/v1beta2, kind: Cluster, name: alpha, namespace: "${NAMESPACE}"}
- {kind: Secret, fate: kept, metadata: {name: registry}}
- {kind: Secret, fate: kept, metadata: {name: authority}}
