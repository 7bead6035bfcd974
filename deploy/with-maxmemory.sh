#!/bin/sh
# Runs a command that starts Redis, with a maxmemory: sh with-maxmemory.sh redis-server redis.conf
#
# A full Redis refuses steps, and they can be sent again. One with no cap is killed with its host.
set -eu

if [ -n "${GRADWIRE_REDIS_MAXMEMORY:-}" ]; then
    exec "$@" --maxmemory "$GRADWIRE_REDIS_MAXMEMORY"
fi

# A cap that the command or its configuration already has stays.
for word in "$@"; do
    case $word in
        --maxmemory) exec "$@" ;;
        *.conf) if grep -qiE '^\s*maxmemory\s' "$word"; then exec "$@"; fi ;;
    esac
done

# Rewriting the append-only file can double Redis's size. So it gets 30% of the host, which leaves
# 30% for the service and 10% for the system, or 45% of its container's limit if that is less.
read -r _ host_kib _ < /proc/meminfo
cap=$((host_kib * 1024 / 100 * 30))
# The nodes of a Cluster on one host share that.
if [ -n "${CLUSTER_NODES:-}" ]; then
    cap=$((cap / $(echo "$CLUSTER_NODES" | wc -w)))
fi
for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    if [ -r "$file" ] && read -r limit < "$file" && [ "$limit" != max ]; then
        share=$((limit / 100 * 45))
        cap=$((share < cap ? share : cap))
    fi
done
echo "Redis may hold $((cap >> 20)) MiB. GRADWIRE_REDIS_MAXMEMORY sets another cap."
exec "$@" --maxmemory "$cap"
