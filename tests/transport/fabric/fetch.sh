#!/bin/sh
# Unpacks Debian's libfabric into the folder $1, with whatever it needs that this system lacks.
# Given the name of a Debian release as $2, it unpacks only that release's headers.
set -eu
unpack=$(dirname "$0")/../../guest/unpack.sh
if [ -n "${2:-}" ]; then
    sh "$unpack" -r "$2" "$1" libfabric-dev
else
    sh "$unpack" "$1" libfabric-dev libfabric1 --with-dependencies libfabric-bin iproute2
fi
cd "$1"

# One folder for the loader, and one for the shell.
mkdir -p libraries programs
find . -name '*.so.*' -not -path './libraries/*' -exec ln -sf ../{} libraries/ \;
if [ -e libraries/libpsm_infinipath.so.1.16 ]; then # its package makes this link as it is installed
    ln -sf libpsm_infinipath.so.1.16 libraries/libpsm_infinipath.so.1
fi
find . \( -name fi_pingpong -o -name ip -o -name tc \) -type f -perm -u+x -exec ln -sf ../{} programs/ \;
