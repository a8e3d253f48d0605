#!/usr/bin/env bash
# Unpacks Debian's OpenSSH and iproute2 into a folder, for the tests with two hosts.
# Nothing is installed on the machine, and no service starts.
set -euo pipefail
target=$(realpath -m "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch"/{lists,archives}/partial
apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o APT::Sandbox::User=root)
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --reinstall --no-install-recommends \
  openssh-server openssh-client iproute2
for package in "$scratch"/archives/*.deb; do
  dpkg --extract "$package" "$scratch/files"
done
mv "$scratch/files" "$target"
