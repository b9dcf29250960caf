# The bootstrap cluster of kind.yaml. The Docker provider makes its nodes through this socket.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
name: capi-move-e2e
nodes:
  - role: control-plane
    extraMounts:
      - {hostPath: /var/run/docker.sock, containerPath: /var/run/docker.sock}
