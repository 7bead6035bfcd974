"""What the tests of sharded sessions look at in Redis."""

from gradwire_service.store.redis import keys

# In one script, since a snapshot may be replacing chunks.
_DUMP = """
local dumps = {}
for n, key in ipairs(redis.call('KEYS', ARGV[1])) do dumps[n] = {key, redis.call('DUMP', key)} end
return dumps
"""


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
    dumps = redis.eval(_DUMP, 0, f"{journal}*")

    def go_back():
        with redis.pipeline() as atomic:
            atomic.delete(journal, *redis.keys(f"{journal}*"))
            for key, dump in dumps:
                atomic.restore(key, 0, dump)
            atomic.execute()

    return go_back


def listeners(redis):
    return redis.pubsub_numsub(keys.mailbox(0, "all"))[0][1]
