"""What the tests of sharded sessions look at in Redis."""

from gradwire_service.store.redis import keys


def journals(redis, id):
    """The keys of a session's own journal, and then of each slice's."""
    found = [key.decode() for key in redis.keys(f"gradwire:{{~:/{id}/*}}")]
    return [f"gradwire:{{:{id}}}", *sorted(found)]


def chunk_bytes(redis, journal):
    return sum(redis.strlen(key) for key in redis.keys(f"{journal}:chunk:*"))


def records(redis, journal):
    number, base = map(int, redis.hmget(journal, "number", "base"))
    return number - base


def saved(redis, journal):
    """A function that puts the journal back to how it is now, as an old dump of its node would."""
    dumps = {key: redis.dump(key) for key in redis.keys(f"{journal}*")}

    def go_back():
        with redis.pipeline() as atomic:
            atomic.delete(journal, *redis.keys(f"{journal}*"))
            for key, dump in dumps.items():
                if dump:
                    atomic.restore(key, 0, dump)
            atomic.execute()

    return go_back


def listeners(redis):
    return redis.pubsub_numsub(keys.mailbox(0, "all"))[0][1]
