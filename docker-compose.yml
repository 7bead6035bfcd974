# Gradwire and a durable Redis, reachable from this machine only: docker compose up

name: gradwire

services:
  gradwire:
    build: .
    # All of it, so that the service can refuse a misspelt name.
    env_file: [{ path: .env, required: false }]
    environment:
      # Once this is set, every caller needs a token. It is passed on unset if unset and empty if
      # empty, since the service refuses an empty one.
      - GRADWIRE_TOKENS${GRADWIRE_TOKENS+=}${GRADWIRE_TOKENS-}
      # Or a file of them, at a path inside the container: see docs/operations.md.
      - GRADWIRE_TOKENS_FILE${GRADWIRE_TOKENS_FILE+=}${GRADWIRE_TOKENS_FILE-}
      # The callers' variable, which the service refuses if it stands in for those above.
      - GRADWIRE_TOKEN=${GRADWIRE_TOKEN-}
      # It listens on the container's network, which is published on loopback alone.
      - GRADWIRE_ALLOW_ANONYMOUS=${GRADWIRE_ALLOW_ANONYMOUS:-true}
      # The first is the name by which other containers of this project call it.
      - GRADWIRE_ALLOWED_HOSTS=gradwire${GRADWIRE_ALLOWED_HOSTS:+,}${GRADWIRE_ALLOWED_HOSTS-}
      - GRADWIRE_REDIS=${GRADWIRE_REDIS:-redis://redis:6379}
      # Redis shares the host: see deploy/with-maxmemory.sh.
      - GRADWIRE_MEMORY_SHARE=${GRADWIRE_MEMORY_SHARE:-0.3}
      # From your shell or .env file. An empty one has its default.
      - GRADWIRE_WORKERS=${GRADWIRE_WORKERS-}
      - GRADWIRE_KEEP_ALIVE_SECONDS=${GRADWIRE_KEEP_ALIVE_SECONDS-}
      - GRADWIRE_PLUGIN=${GRADWIRE_PLUGIN-}
      - GRADWIRE_LOG_LEVEL=${GRADWIRE_LOG_LEVEL-}
      - GRADWIRE_CORS_ORIGINS=${GRADWIRE_CORS_ORIGINS-}
      - GRADWIRE_TLS_CERT=${GRADWIRE_TLS_CERT-}
      - GRADWIRE_TLS_KEY=${GRADWIRE_TLS_KEY-}
      - GRADWIRE_MAX_BODY_BYTES=${GRADWIRE_MAX_BODY_BYTES-}
      - GRADWIRE_MAX_JSON_BYTES=${GRADWIRE_MAX_JSON_BYTES-}
      - GRADWIRE_MAX_PARAMETERS=${GRADWIRE_MAX_PARAMETERS-}
      - GRADWIRE_MAX_TENSORS=${GRADWIRE_MAX_TENSORS-}
      - GRADWIRE_MAX_NAME_LENGTH=${GRADWIRE_MAX_NAME_LENGTH-}
      - GRADWIRE_MAX_SESSIONS=${GRADWIRE_MAX_SESSIONS-}
      - GRADWIRE_MAX_WORKERS=${GRADWIRE_MAX_WORKERS-}
      - GRADWIRE_MAX_STALL_SECONDS=${GRADWIRE_MAX_STALL_SECONDS-}
      - GRADWIRE_MAX_IN_FLIGHT_BYTES=${GRADWIRE_MAX_IN_FLIGHT_BYTES-}
      - GRADWIRE_MAX_CACHE_BYTES=${GRADWIRE_MAX_CACHE_BYTES-}
      # The container has its own address and folders, whatever .env says of this machine's.
      - GRADWIRE_HOST=0.0.0.0
      - GRADWIRE_PORT=8000
      - GRADWIRE_DATA=
      - GRADWIRE_KERNEL_CACHE=
    ports:
      # Set GRADWIRE_TOKENS before publishing on any other address.
      - 127.0.0.1:${GRADWIRE_PORT:-8000}:8000
    networks: [default, store]
    depends_on:
      redis: { condition: service_healthy }
    cap_drop: [ALL]
    stop_grace_period: 30s
    restart: unless-stopped

  redis:
    image: redis:8
    entrypoint: [sh, /etc/with-maxmemory.sh, docker-entrypoint.sh]
    # It has no password: no port is published, and only the service shares its network.
    command: [redis-server, /etc/redis.conf, --dir, /data, --protected-mode, "no"]
    environment:
      # Such as 4gb. By default, 30% of the host's memory.
      GRADWIRE_REDIS_MAXMEMORY: ${GRADWIRE_REDIS_MAXMEMORY-}
      # Keep freed memory for the next gradient, which is then stored two to three times as fast.
      # Redis stays at its peak size, which it would reach again before each snapshot anyway.
      # Without the second option, large freed stretches are never used again, and it grows.
      JE_MALLOC_CONF: dirty_decay_ms:-1,lg_extent_max_active_fit:32
    networks: [store]
    volumes:
      - ./deploy/redis.conf:/etc/redis.conf:ro
      - ./deploy/with-maxmemory.sh:/etc/with-maxmemory.sh:ro
      - redis-data:/data
    healthcheck:
      # With -e, this fails until Redis has loaded its data.
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      start_period: 10m
    restart: unless-stopped

networks:
  store: { internal: true }

volumes:
  redis-data:
