#!/bin/sh
# unpack.sh [-a ARCHITECTURE] [-r RELEASE] FOLDER [PACKAGE...] [--with-dependencies PACKAGE...]
#
# Unpacks Debian's packages into FOLDER. It needs no root, and leaves the system's lists alone.
# The packages after --with-dependencies come with whatever they need that this system lacks.
# With -a they come with all that they need, since the folder is then for a guest.
set -eu
architecture= release=
while getopts a:r: option; do
    case $option in
    a) architecture=$OPTARG ;;
    r) release=$OPTARG ;;
    *) exit 2 ;;
    esac
done
shift $((OPTIND - 1))
mkdir -p "$1/apt/lists/partial" "$1/apt/cache/archives/partial"
root=$(cd "$1" && pwd)
shift
cd "$root/apt"

private() {
    if [ -n "$release" ]; then
        set -- -o Dir::Etc::SourceList="$root/apt/sources.list" -o Dir::Etc::SourceParts=- "$@"
    fi
    if [ -n "$architecture" ]; then
        set -- -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" \
            -o Dir::State::status=/dev/null "$@"
    fi
    apt-get -qq -o Dir::State::Lists="$root/apt/lists" -o Dir::Cache="$root/apt/cache" \
        -o Acquire::Languages=none -o Acquire::Retries=3 -o APT::Sandbox::User="$(id -un)" \
        -o Debug::NoLocking=true "$@"
}

to_install() {
    private --simulate --no-install-recommends install "$@" | awk '$1 == "Inst" { print $2 }'
}

if [ -n "$release" ]; then
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$')
    echo "deb $mirror $release main" >sources.list
fi
# One unreachable source of the system's is no reason to stop: the download says what is missing.
private update 2>update.log || true
wanted=
for package; do
    shift
    case $package in
    --with-dependencies)
        wanted="$wanted $* $(to_install "$@")"
        break
        ;;
    # Such a name stands for the current kernel, whose own package has the version in its name.
    linux-image-*) wanted="$wanted $(to_install "$package" | grep '^linux-image-')" ;;
    *) wanted="$wanted $package" ;;
    esac
done
private download $wanted || { cat update.log >&2; exit 1; }
for package in *.deb; do
    dpkg -x "$package" "$root"
done
rm -r "$root/apt"
