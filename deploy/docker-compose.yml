# Two replicas behind nginx, on one durable Redis: docker compose -f deploy/docker-compose.yml up
# To add a replica, name it here and in nginx.conf.

name: gradwire-replicated

services:
  nginx:
    image: nginx:stable-alpine
    user: nginx
    volumes:
      - ./nginx.conf:/etc/nginx/nginx.conf:ro
    ports:
      # Set GRADWIRE_TOKENS before publishing on any other address.
      - 127.0.0.1:${GRADWIRE_PORT:-8000}:8000
    depends_on:
      # nginx looks up the replicas' addresses once, so it restarts when one is replaced.
      replica-1: { condition: service_healthy, restart: true }
      replica-2: { condition: service_healthy, restart: true }
    cap_drop: [ALL]
    restart: unless-stopped

  replica-1:
    extends: { file: ../docker-compose.yml, service: gradwire }
    environment:
      # The name by which other containers of this project call it.
      GRADWIRE_ALLOWED_HOSTS: nginx
    ports: !reset []

  replica-2:
    extends: replica-1

  redis:
    extends: { file: ../docker-compose.yml, service: redis }

networks:
  store: { internal: true }

volumes:
  redis-data:
