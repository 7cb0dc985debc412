#!/bin/sh
# Unpacks AMD's headers, its real library and what that links to, into the folder $1.
# It needs no root, and leaves the system's package lists alone.
set -eu
mkdir -p "$1/apt/lists/partial" "$1/apt/cache/archives/partial"
root=$(cd "$1" && pwd)
cd "$root/apt"

private() {
    apt-get -qq -o Dir::State::Lists="$root/apt/lists" -o Dir::Cache="$root/apt/cache" \
        -o Acquire::Languages=none -o Acquire::Retries=3 -o APT::Sandbox::User="$(id -un)" "$@"
}

# One unreachable source of the system's is no reason to stop: the download says what is missing.
private update 2>update.log || true
elf=libelf1t64 # its name since Debian 13
private --print-uris download "$elf" >/dev/null 2>&1 || elf=libelf1
private download libhsa-runtime-dev libamdhip64-dev libhsa-runtime64-1 libhsakmt1 \
    libdrm-amdgpu1 libdrm2 libnuma1 "$elf" || { cat update.log >&2; exit 1; }
for package in *.deb; do
    dpkg -x "$package" "$root"
done
cd "$root"
rm -r apt
