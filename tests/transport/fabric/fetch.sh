#!/bin/sh
# Unpacks Debian's libfabric into the folder $1, with whatever it needs that this system lacks.
# Given the name of a Debian release as $2, it unpacks only that release's headers.
# It needs no root, and leaves the system's package lists alone.
set -eu
mkdir -p "$1/apt/lists/partial" "$1/apt/cache/archives/partial"
root=$(cd "$1" && pwd)
release=${2:-}
cd "$root/apt"

private() {
    if [ -n "$release" ]; then
        set -- -o Dir::Etc::SourceList="$root/apt/sources.list" -o Dir::Etc::SourceParts=- "$@"
    fi
    apt-get -qq -o Dir::State::Lists="$root/apt/lists" -o Dir::Cache="$root/apt/cache" \
        -o Acquire::Languages=none -o Acquire::Retries=3 -o APT::Sandbox::User="$(id -un)" \
        -o Debug::NoLocking=true "$@"
}

if [ -n "$release" ]; then
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$')
    echo "deb $mirror $release main" >sources.list
fi
# One unreachable source of the system's is no reason to stop: the download says what is missing.
private update 2>update.log || true
if [ -n "$release" ]; then
    wanted=libfabric-dev
else
    lacking=$(private --simulate --no-install-recommends install libfabric-bin iproute2 |
        awk '$1 == "Inst" { print $2 }')
    wanted="libfabric-dev libfabric1 libfabric-bin $lacking"
fi
private download $wanted || { cat update.log >&2; exit 1; }
for package in *.deb; do
    dpkg -x "$package" "$root"
done
cd "$root"
rm -r apt

# One folder for the loader, and one for the shell.
mkdir -p libraries programs
find . -name '*.so.*' -not -path './libraries/*' -exec ln -sf ../{} libraries/ \;
if [ -e libraries/libpsm_infinipath.so.1.16 ]; then # its package makes this link as it is installed
    ln -sf libpsm_infinipath.so.1.16 libraries/libpsm_infinipath.so.1
fi
find . \( -name fi_pingpong -o -name ip -o -name tc \) -type f -perm -u+x -exec ln -sf ../{} programs/ \;
