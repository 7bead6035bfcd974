# The services of deploy/cluster.yml. Paths start at the repository's root.
# To add a replica, name it here with a port of its own, and lower each one's share of the memory.

services:
  replica-1:
    extends: { file: docker-compose.yml, service: gradwire }
    environment:
      # The first four are the names by which other containers of this project call the replicas.
      GRADWIRE_ALLOWED_HOSTS: replica-1,replica-2,replica-3,replica-4${GRADWIRE_ALLOWED_HOSTS:+,}${GRADWIRE_ALLOWED_HOSTS-}
      GRADWIRE_REDIS: ${GRADWIRE_REDIS:-redis+cluster://redis-1,redis-2,redis-3,redis-4}
      GRADWIRE_MEMORY_SHARE: ${GRADWIRE_MEMORY_SHARE:-0.075}
    # Set GRADWIRE_TOKENS before publishing on any other address.
    ports: !override ["127.0.0.1:${GRADWIRE_PORT_1:-8001}:8000"]
    depends_on: !override
      redis-1: { condition: service_healthy }
      redis-2: { condition: service_healthy }
      redis-3: { condition: service_healthy }
      redis-4: { condition: service_healthy }

  replica-2:
    extends: replica-1
    ports: !override ["127.0.0.1:${GRADWIRE_PORT_2:-8002}:8000"]

  replica-3:
    extends: replica-1
    ports: !override ["127.0.0.1:${GRADWIRE_PORT_3:-8003}:8000"]

  replica-4:
    extends: replica-1
    ports: !override ["127.0.0.1:${GRADWIRE_PORT_4:-8004}:8000"]

  redis-1:
    extends: { file: docker-compose.yml, service: redis }
    command: [redis-server, /etc/redis.conf, --dir, /data, --protected-mode, "no",
      --include, /etc/redis-cluster.conf, --cluster-announce-hostname, redis-1]
    environment:
      # They share the slots in this order, and the host's memory. Change it only with empty volumes.
      CLUSTER_NODES: redis-1 redis-2 redis-3 redis-4
    volumes:
      - ./deploy/redis-cluster.conf:/etc/redis-cluster.conf:ro
      - ./deploy/join-cluster.sh:/etc/join-cluster.sh:ro
      - redis-1-data:/data
    healthcheck:
      # This also forms the Cluster. A service that ran once would not run again after a reboot.
      test: [CMD, sh, /etc/join-cluster.sh]

  redis-2:
    extends: redis-1
    command: [redis-server, /etc/redis.conf, --dir, /data, --protected-mode, "no",
      --include, /etc/redis-cluster.conf, --cluster-announce-hostname, redis-2]
    volumes:
      - redis-2-data:/data

  redis-3:
    extends: redis-1
    command: [redis-server, /etc/redis.conf, --dir, /data, --protected-mode, "no",
      --include, /etc/redis-cluster.conf, --cluster-announce-hostname, redis-3]
    volumes:
      - redis-3-data:/data

  redis-4:
    extends: redis-1
    command: [redis-server, /etc/redis.conf, --dir, /data, --protected-mode, "no",
      --include, /etc/redis-cluster.conf, --cluster-announce-hostname, redis-4]
    volumes:
      - redis-4-data:/data

networks:
  store: { internal: true }

volumes:
  redis-1-data:
  redis-2-data:
  redis-3-data:
  redis-4-data:
