#!/bin/sh
# Starts Redis with the password in REDISCLI_AUTH, within MEMORY_LIMIT bytes.
# The arguments are redis-server's.
set -eu

# An empty password would leave Redis open, and the service puts this one in a URL.
password=${REDISCLI_AUTH:-}
case $password in
    *[!A-Za-z0-9._~-]*) password= ;;
esac
if [ "${#password}" -lt 16 ]; then
    echo "The password in the Secret gradwire-redis needs 16 or more letters, digits, '.', '_'," \
        "'~' or '-', and no line break. Make one with: openssl rand -hex 24" >&2
    exit 1
fi

# Rewriting the append-only file can double Redis's size.
# The other script has Redis load a dump that was put in a new volume.
# The password goes through stdin, since others on the node can read a command line.
exec sh "$(dirname "$0")/with-maxmemory.sh" \
    redis-server "$@" --maxmemory $((MEMORY_LIMIT / 100 * 45)) - << END
requirepass $password
END
