#!/usr/bin/env bash
# Says at once what the proof lacks on this machine.
set -euo pipefail

status=0
lack() {
  echo "The proof on real pods needs $*." >&2
  status=1
}

# need SOURCE PROGRAM...
need() {
  local program
  for program in "${@:2}"; do
    command -v "$program" >/dev/null || lack "$program, from $1"
  done
}

((EUID == 0)) || lack root
need "Kubernetes' server programs, on PATH or beside kube-apiserver" kubelet kube-proxy kube-scheduler
need "the Debian package util-linux" unshare setpriv findmnt
need "the Debian package binutils" strip
need "the Debian package containerd" containerd ctr
need "the Debian package containernetworking-plugins" /usr/lib/cni/bridge
need "the Debian package dnsmasq-base" dnsmasq
need "the Debian package iproute2" ip
need "the Debian package openssh-client" ssh ssh-keygen
for name in git gpg iptables jq openssl python3 runc; do
  need "the Debian package $name" "$name"
done
exit "$status"
