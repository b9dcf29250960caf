# The images for templates/deploy. Build them from a folder that has the program, such as an unpacked release:
#   docker build -f templates/Dockerfile --target capi-move -t capi-move FOLDER
#   docker build -f templates/Dockerfile --target capi-move-drill -t capi-move-drill FOLDER
# Each step installs only what its base lacks, so with bases of your own the build needs no network.
ARG BASE=debian:trixie-slim
ARG CONDA_BASE=mambaorg/micromamba:2.2.0

FROM ${BASE} AS capi-move
# A bucket's certificate is checked against these.
RUN [ -s /etc/ssl/certs/ca-certificates.crt ] || { apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*; }
COPY capi-move /usr/local/bin/capi-move
# By number, or a kubelet cannot tell that it is not root.
USER 65532:65532
ENTRYPOINT ["capi-move"]

FROM ${CONDA_BASE} AS kubernetes
USER 0:0
# The drill's API server has to accept your CRDs, so it should be no older than your management cluster's.
ARG KUBERNETES_VERSION=1.34
RUN [ -x /usr/local/bin/kube-apiserver ] || { micromamba create --yes --quiet --prefix /tmp/kubernetes \
    --override-channels --channel conda-forge "kubernetes-server=${KUBERNETES_VERSION}" \
    && install -D /tmp/kubernetes/bin/kube-apiserver /usr/local/bin/kube-apiserver; }

# With the servers that `drill --local` starts. It needs a writable /tmp.
FROM capi-move AS capi-move-drill
USER 0:0
# From Debian, since conda-forge has etcd 3.4, and only 3.5 and later support arm64.
RUN command -v etcd || { apt-get update \
    && apt-get install -y --no-install-recommends etcd-server && rm -rf /var/lib/apt/lists/*; }
COPY --from=kubernetes /usr/local/bin/kube-apiserver /usr/local/bin/kube-apiserver
USER 65532:65532

# The last stage is what a build without --target gives.
FROM capi-move
