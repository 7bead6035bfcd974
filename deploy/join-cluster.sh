#!/bin/sh
# Joins this container's Redis to the Cluster of CLUSTER_NODES, and fails until that is whole.
#
# It is each node's health check, so it runs again after any restart. It changes nothing in a
# Cluster that is whole.
set -eu

slots_known_to() {
    redis-cli -e -h "$1" cluster info | sed -n 's/^cluster_slots_assigned:\([0-9]*\).*/\1/p'
}

# With -e, this fails until Redis has loaded its data.
redis-cli -e ping > /dev/null
self=$(redis-cli -e config get cluster-announce-hostname | tail -n 1)
known=$(redis-cli -e cluster nodes)
count=$(echo "$CLUSTER_NODES" | wc -w)
place=0
status=0

for node in $CLUSTER_NODES; do
    place=$((place + 1))
    if [ "$node" = "$self" ] && [ "$(slots_known_to 127.0.0.1)" = 0 ]; then
        redis-cli cluster set-config-epoch "$place"
        redis-cli -e cluster addslotsrange \
            $((16384 * (place - 1) / count)) $((16384 * place / count - 1))
    fi
done

# Nodes call each other by address, so they must meet again when all of those have changed.
for node in $CLUSTER_NODES; do
    [ "$node" != "$self" ] || continue
    address=$(getent ahostsv4 "$node" | head -n 1 | cut -d ' ' -f 1)
    if ! echo "$known" | grep -q " $address:6379@16379,${node}[, ].* connected"; then
        echo "$node is not connected yet."
        status=1
        # Let a new node take its slots first: it can set its epoch only while it knows no other.
        if [ -n "$address" ] && slots_known_to "$address" | grep -qv '^0$'; then
            redis-cli -e cluster meet "$address" 6379
        fi
    fi
done

if echo "$known" | grep -E 'fail|noaddr'; then
    status=1
fi
redis-cli -e cluster info | grep '^cluster_state:ok' || status=1
exit "$status"
