#!/bin/sh
# Runs a command that starts Redis, with a maxmemory: sh with-maxmemory.sh redis-server redis.conf
# It also has Redis load a dump.rdb that was put in a new volume.
#
# A full Redis refuses steps, and they can be sent again. One with no cap is killed with its host.
set -eu

# With an append-only file, Redis ignores a dump, and would start empty without a word. So a dump
# becomes the base of that file, unless the file has ever held anything.
folder=. appends=no last=
for word in "$@"; do
    case "$last $word" in
        "--dir "*) folder=$word ;;
        "--appendonly "*) appends=$word ;;
        *.conf) if grep -qiE '^\s*appendonly\s+yes' "$word"; then appends=yes; fi ;;
    esac
    last=$word
done
dump=$folder/dump.rdb log=$folder/appendonlydir
if [ "$appends" = yes ] && [ -f "$dump" ]; then
    if [ -e "$folder/appendonly.aof" ] || grep -qs gradwire: "$log"/*.base.* ||
        find "$log" -name '*.incr.aof' \( -size +0 -o ! -name '*.1.incr.aof' \) 2>&- | grep -q .
    then
        echo "WARNING: Redis ignores $dump, since $log has data." \
            "To go back to the dump, stop Redis and remove that folder." >&2
    else
        rm -rf "$log.new"
        mkdir -m 700 "$log.new"
        cp "$dump" "$log.new/appendonly.aof.1.base.rdb"
        echo "file appendonly.aof.1.base.rdb seq 1 type b" > "$log.new/appendonly.aof.manifest"
        chown -R --reference="$folder" "$log.new" 2>&- || true
        sync "$log.new"/*
        rm -rf "$log"
        mv "$log.new" "$log"
        mv "$dump" "$folder/dump.loaded.rdb"
        echo "Redis starts from $dump, which is now named dump.loaded.rdb."
    fi
fi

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
