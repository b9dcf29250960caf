name: release

"on":
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          - {runner: macos-15, target: aarch64-apple-darwin}
          - {runner: macos-15-intel, target: x86_64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y musl-tools
      - run: rustup update stable && rustup target add "$TARGET"
      - run: cargo test --locked --release --target "$TARGET" --package capi-move
      - run: cargo build --locked --release --target "$TARGET"
      - run: scripts/bundle.sh "target/$TARGET/release/capi-move" "capi-move-$GITHUB_REF_NAME-$TARGET"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: capi-move-*.tar.gz

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: sha256sum capi-move-*.tar.gz > SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --generate-notes capi-move-*.tar.gz SHA256SUMS
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}

  # The repository variable IMAGE_PREFIX is where the images go, as HOST/OWNER. Without it none is pushed.
  images:
    needs: build
    if: vars.IMAGE_PREFIX != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      PREFIX: ${{ vars.IMAGE_PREFIX }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          pattern: "*-linux-musl"
          merge-multiple: true
      - uses: docker/setup-qemu-action@v3
        with:
          platforms: arm64
      - name: Build each image, and start its programs
        run: |
          for pair in amd64:x86_64 arm64:aarch64; do
            arch=${pair%:*} folder=capi-move-$GITHUB_REF_NAME-${pair#*:}-unknown-linux-musl
            tar -xzf "$folder.tar.gz"
            run=(docker run --rm --platform "linux/$arch" --read-only --network none)
            for image in capi-move capi-move-drill; do
              docker build --platform "linux/$arch" -f templates/Dockerfile --target "$image" \
                -t "$image:$arch" "$folder"
              "${run[@]}" "$image:$arch" version
            done
            for server in etcd kube-apiserver; do
              "${run[@]}" --entrypoint "$server" "capi-move-drill:$arch" --version
            done
          done
      - name: Log in
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: docker login --username "$USERNAME" --password-stdin "${PREFIX%%/*}" <<<"$PASSWORD"
      - name: Push both architectures under the version
        run: |
          for image in capi-move capi-move-drill; do
            name=$PREFIX/$image:${GITHUB_REF_NAME#v}
            for arch in amd64 arm64; do
              docker tag "$image:$arch" "$name-$arch"
              docker push "$name-$arch"
            done
            docker buildx imagetools create --tag "$name" "$name-amd64" "$name-arm64"
          done
