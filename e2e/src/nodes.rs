//! Node containers with a real containerd, on the Docker engine of this machine.
