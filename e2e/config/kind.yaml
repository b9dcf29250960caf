# The spec on kind, with Cluster API's Docker provider. docs/e2e.md says how to make the
# bootstrap cluster. Paths are relative to this folder, and commands run in it.
kubeconfig: kind.kubeconfig
flavours:
  - {name: plain, template: ../../templates/flavours/docker.yaml}
  - {name: topology, template: ../../templates/flavours/docker-topology.yaml}
variables:
  CAPI_VERSION: v1.13.4
  CLUSTER_TOPOLOGY: "true"
  KUBERNETES_VERSION: v1.34.0
  POD_CIDR: 10.244.0.0/16
# The nodes pull the released providers. List here, or in $IMAGES, any that they cannot.
images: []
optionalImages: []
# kind's node image brings a network plugin, and its manifest.
addonsCommand: >-
  docker run --rm --entrypoint cat "kindest/node:$KUBERNETES_VERSION" /kind/manifests/default-cni.yaml
  | sed "s#{{ .PodSubnet }}#$POD_CIDR#"
  | kubectl apply -f -
initCommand: >-
  clusterctl init --wait-providers
  --core "cluster-api:$CAPI_VERSION" --infrastructure "docker:$CAPI_VERSION"
  --bootstrap "kubeadm:$CAPI_VERSION" --control-plane "kubeadm:$CAPI_VERSION"
disasterCommand: >-
  kind delete cluster --name capi-move-e2e
  && kind create cluster --config kind-cluster.yaml --wait 5m
  && for image in $IMAGES; do kind load docker-image --name capi-move-e2e "$image"; done
intervals:
  provision: 20m
  takeOver: 10m
  observe: 3m
  delete: 10m
  poll: 5s
