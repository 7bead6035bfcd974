# Gradwire and a durable Redis, reachable from this machine only: docker compose up

name: gradwire

services:
  gradwire:
    build: .
    environment:
      GRADWIRE_REDIS: redis://redis:6379
      # It listens on the container's network, which is published on loopback alone.
      GRADWIRE_ALLOW_ANONYMOUS: "true"
      # The name by which other containers of this project call it.
      GRADWIRE_ALLOWED_HOSTS: gradwire
      # Passed on from your shell or .env file. Once it is set, every caller needs a token.
      GRADWIRE_TOKENS:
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
    # It has no password: no port is published, and only the service shares its network.
    command: [redis-server, /etc/redis.conf, --dir, /data, --protected-mode, "no"]
    environment:
      # Keep freed memory for the next gradient, which is then stored two to three times as fast.
      # Redis stays at its peak size, which it would reach again before each snapshot anyway.
      # Without the second option, large freed stretches are never used again, and it grows.
      JE_MALLOC_CONF: dirty_decay_ms:-1,lg_extent_max_active_fit:32
    networks: [store]
    volumes:
      - ./deploy/redis.conf:/etc/redis.conf:ro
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
