#!/bin/sh
# soft_roce.sh FOLDER COMMAND...
# Runs in the guest: makes Soft-RoCE cards, and runs the command. FOLDER has Debian's libfabric.
set -eu
folder=$1
shift
PATH=$PATH:$folder/programs:$folder/usr/bin # iproute2 is there, if the system lacks it

# libibverbs looks for its drivers in fixed places.
[ ! -d "$folder/etc/libibverbs.d" ] || cp -r "$folder/etc/libibverbs.d" /etc
for drivers in "$folder"/usr/lib/*/libibverbs; do
    export LD_LIBRARY_PATH="$LD_LIBRARY_PATH:$drivers"
done
for module in crc32_generic dummy veth sch_netem ib_uverbs rdma_ucm rdma_rxe; do
    modprobe $module
done

card() { # NAME INTERFACE ADDRESS
    ip address add "$3" dev "$2"
    ip link set "$2" mtu 9000 up
    rdma link add "$1" type rxe netdev "$2"
}
ip link add solo type dummy
card rxe0 solo 192.0.2.1/24
# Between these two, packets really travel, so a test can delay or drop them.
ip link add near type veth peer name far
for interface in all near far; do
    echo 1 >/proc/sys/net/ipv4/conf/$interface/accept_local
    echo 0 >/proc/sys/net/ipv4/conf/$interface/rp_filter
    echo 1 >/proc/sys/net/ipv4/conf/$interface/arp_ignore
done
card rxe1 near 198.51.100.1/24
card rxe2 far 198.51.100.2/24
chmod 666 /dev/infiniband/*

# The verbs provider reads all of this each time it starts, which takes seconds under emulation.
mount --bind /dev/null /proc/kallsyms
ulimit -l unlimited
ulimit -n 65536
exec "$@"
