# shellcheck shell=bash
# Sourced by the other scripts. Makes etcd, kube-apiserver and kube-controller-manager
# available to the lab, which looks in $KUBEBUILDER_ASSETS and then on PATH.

KUBERNETES_VERSION=1.34.3
ETCD_VERSION=3.6.4
LAB_CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/capi-move

# For tests, and not for benchmarks: the control planes collect garbage less often and never wait for the disk.
# So many run at once that a second thread in each would only spin.
spare_the_lab() {
  export GOGC=${GOGC:-400} GOMAXPROCS=${GOMAXPROCS:-1} ETCD_UNSAFE_NO_FSYNC=true
}

has_lab_tools() {
  local tool
  for tool in etcd kube-apiserver kube-controller-manager; do
    [ -x "${KUBEBUILDER_ASSETS:-/nonexistent}/$tool" ] || command -v "$tool" >/dev/null || return 1
  done
}

from_conda_forge() {
  local installer
  for installer in micromamba mamba conda; do
    command -v "$installer" >/dev/null || continue
    echo "Installing the control plane from conda-forge with $installer." >&2
    rm -rf "$LAB_CACHE/conda"
    "$installer" create --yes --quiet --prefix "$LAB_CACHE/conda" --override-channels --channel conda-forge \
      "kubernetes-server=${KUBERNETES_VERSION%.*}" etcd >&2 && return
  done
  return 1
}

# download_checked URL SHA256 FILE
download_checked() {
  curl --fail --silent --show-error --location --retry 3 --output "$3" "$1" || return
  if [ "$(sha256sum <"$3" | cut -d' ' -f1)" != "$2" ]; then
    echo "$1 does not match its checksum." >&2
    return 1
  fi
}

from_official_releases() {
  local arch work=$LAB_CACHE/download tool url sum
  case $(uname -sm) in
    "Linux x86_64") arch=amd64 ;;
    "Linux aarch64") arch=arm64 ;;
    *) return 1 ;; # Kubernetes releases its servers for Linux only.
  esac
  echo "Downloading the official releases of Kubernetes and etcd." >&2
  rm -rf "$work" && mkdir -p "$work" || return
  for tool in kube-apiserver kube-controller-manager; do
    url=https://dl.k8s.io/release/v$KUBERNETES_VERSION/bin/linux/$arch/$tool
    sum=$(curl --fail --silent --show-error --location "$url.sha256") || return
    download_checked "$url" "$sum" "$work/$tool" && chmod +x "$work/$tool" || return
  done
  local release=etcd-v$ETCD_VERSION-linux-$arch
  url=https://github.com/etcd-io/etcd/releases/download/v$ETCD_VERSION
  sum=$(curl --fail --silent --show-error --location "$url/SHA256SUMS" | grep -F "$release.tar.gz") || return
  download_checked "$url/$release.tar.gz" "${sum%% *}" "$work/etcd.tar.gz" || return
  tar -xzf "$work/etcd.tar.gz" -C "$work" --strip-components 1 "$release/etcd" || return
  # Only a complete and checked set gets the name that later runs trust.
  rm -rf "$work/etcd.tar.gz" "$LAB_CACHE/release" && mv "$work" "$LAB_CACHE/release"
}

use_cached_tools() {
  local folder
  for folder in "$LAB_CACHE/conda/bin" "$LAB_CACHE/release"; do
    if KUBEBUILDER_ASSETS=$folder has_lab_tools; then
      export KUBEBUILDER_ASSETS=$folder
      return
    fi
  done
  return 1
}

if ! has_lab_tools && ! use_cached_tools; then
  if ! { from_conda_forge || from_official_releases; } || ! use_cached_tools; then
    echo "Cannot get etcd, kube-apiserver and kube-controller-manager." \
      "Install micromamba, or put them on PATH or in \$KUBEBUILDER_ASSETS." >&2
    exit 1
  fi
fi
