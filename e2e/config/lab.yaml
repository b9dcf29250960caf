# The spec on the lab. The lab fills in the kubeconfig and $E2E, and where it has Docker it adds
# the stand-in's image and sets LAB_BACKEND to docker.
kubeconfig: set-by-the-lab
flavours:
  - {name: plain, template: ../../templates/flavours/lab.yaml}
  - {name: topology, template: ../../templates/flavours/lab-topology.yaml}
variables:
  LAB_BACKEND: inMemory
# No machine has it, so the pivot must warn and go on.
optionalImages: ["capi-move-absent:1"]
initCommand: '"$E2E" install-stand-in "$KUBECONFIG"'
intervals:
  provision: 5m
  takeOver: 3m
  observe: 5s
  delete: 3m
  poll: 500ms
