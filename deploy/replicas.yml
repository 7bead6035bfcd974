# The services of deploy/docker-compose.yml. Paths start at the repository's root.
# To add a replica, name it here and in nginx.conf, and lower each one's share of the memory.

services:
  nginx:
    image: nginx:stable-alpine
    user: nginx
    volumes:
      - ./deploy/nginx.conf:/etc/nginx/nginx.conf:ro
    ports:
      # Set GRADWIRE_TOKENS before publishing on any other address.
      - 127.0.0.1:${GRADWIRE_PORT:-8000}:8000
    ulimits:
      # What nginx.conf asks for. nginx is not root here, so it cannot raise the hard limit itself.
      nofile: 16384
    depends_on:
      # nginx looks up the replicas' addresses once, so it restarts when one is replaced.
      replica-1: { condition: service_healthy, restart: true }
      replica-2: { condition: service_healthy, restart: true }
    cap_drop: [ALL]
    restart: unless-stopped

  replica-1:
    extends: { file: docker-compose.yml, service: gradwire }
    environment:
      # The first is the name by which other containers of this project call it.
      GRADWIRE_ALLOWED_HOSTS: nginx${GRADWIRE_ALLOWED_HOSTS:+,}${GRADWIRE_ALLOWED_HOSTS-}
      GRADWIRE_MEMORY_SHARE: ${GRADWIRE_MEMORY_SHARE:-0.15}
    ports: !reset []

  replica-2:
    extends: replica-1

  redis:
    extends: { file: docker-compose.yml, service: redis }

networks:
  store: { internal: true }

volumes:
  redis-data:
