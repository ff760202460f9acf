#!/usr/bin/env bash
# Builds windrose-VERSION-linux-ARCH.tar.gz and its checksum, and proves it: unpacked outside the checkout,
# it must run `windrose demo --exit`.
#   packaging/tarball.sh [BINARY]   packs BINARY, if given, in place of a build with the profile dist
set -euo pipefail
binary=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
target=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")

if [[ -z $binary ]]; then
  cargo build --profile dist --locked --package windrose --target-dir "$target"
  binary=$target/dist/windrose
fi
version=$("$binary" --version)
name=windrose-${version#windrose }-linux-$(uname -m)

scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
root=$scratch/packed/$name
install -D "$binary" "$root/windrose"
git ls-files -z CHANGELOG.md LICENSE README.md SECURITY.md docs examples k8s 'proto/*.proto' | xargs -0 cp --parents --target-directory "$root"

# The same commit and binary give the same bytes.
tar --create --directory "$scratch/packed" --sort name --owner 0 --group 0 --numeric-owner --mode u=rwX,go=rX \
  --mtime "@$(git log -1 --format=%ct)" "$name" | gzip --no-name >"$scratch/$name.tar.gz"

(
  cd "$scratch"
  tar --extract --file "$name.tar.gz"
  "$name/windrose" demo --exit
  sha256sum "$name.tar.gz" >"$name.tar.gz.sha256"
)
mkdir -p "$target/dist"
mv "$scratch/$name".tar.gz{,.sha256} "$target/dist"
echo "$target/dist/$name.tar.gz"
