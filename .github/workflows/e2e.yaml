# The self-hosted spec under the real controllers, on kind with the Docker provider.
name: e2e
"on":
  workflow_dispatch:
  pull_request:
permissions:
  contents: read
concurrency:
  group: e2e-${{ github.ref }}
  cancel-in-progress: true
jobs:
  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        flavour: [plain, topology]
    env:
      CAPI_VERSION: v1.13.4
      KIND_VERSION: v0.30.0
      CLUSTER_TOPOLOGY: "true"
      # clusterctl reads the providers' releases, and is rate-limited without it.
      GITHUB_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust, kind and clusterctl
        run: |
          rustup toolchain install stable --profile minimal
          tools=$RUNNER_TEMP/tools
          mkdir -p "$tools"
          gh release download "$KIND_VERSION" --repo kubernetes-sigs/kind \
            --pattern kind-linux-amd64 --output "$tools/kind"
          gh release download "$CAPI_VERSION" --repo kubernetes-sigs/cluster-api \
            --pattern clusterctl-linux-amd64 --output "$tools/clusterctl"
          chmod +x "$tools"/*
          echo "$tools" >>"$GITHUB_PATH"
      - name: Allow for several nodes on one kernel
        run: sudo sysctl fs.inotify.max_user_instances=8192 fs.inotify.max_user_watches=1048576
      # Upstream keeps this image for a limited time only. Once it has gone, set CAPD_IMAGE to a copy.
      - name: Get the Docker provider's image
        env:
          COPY: ${{ vars.CAPD_IMAGE }}
        run: |
          image=$(clusterctl init list-images --infrastructure "docker:$CAPI_VERSION" | grep capd-manager)
          docker pull "${COPY:-$image}"
          docker tag "${COPY:-$image}" "$image"
          echo "IMAGES=$image" >>"$GITHUB_ENV"
      - name: Make the bootstrap cluster
        env:
          KUBECONFIG: e2e/config/kind.kubeconfig
        run: |
          kind create cluster --config e2e/config/kind-cluster.yaml --wait 5m
          kind load docker-image --name capi-move-e2e "$IMAGES"
          clusterctl init --wait-providers \
            --core "cluster-api:$CAPI_VERSION" --infrastructure "docker:$CAPI_VERSION" \
            --bootstrap "kubeadm:$CAPI_VERSION" --control-plane "kubeadm:$CAPI_VERSION"
      - name: Run the spec
        run: scripts/e2e.sh --config e2e/config/kind.yaml --flavour ${{ matrix.flavour }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: e2e-${{ matrix.flavour }}
          path: artifacts
