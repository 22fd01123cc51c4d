#!/usr/bin/env bash
# Installs what `make test-deploy` runs. It needs Debian and micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages=(bubblewrap haproxy iproute2 nginx openssl prometheus)
if [ "$(dpkg -s "${packages[@]}" 2>/dev/null | grep -c 'ok installed')" != "${#packages[@]}" ]; then
  sudo=()
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${packages[@]}" >/dev/null
fi
if [ ! -x .tools/deploy/bin/helm ]; then
  micromamba create --yes --quiet --prefix "$PWD/.tools/deploy" --channel conda-forge \
    kubernetes-helm=4 kubernetes-server=1.34 kubernetes-client=1.34 etcd docker-compose
fi
