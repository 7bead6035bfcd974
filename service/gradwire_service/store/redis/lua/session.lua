-- Shared by the scripts that work on a session. KEYS[1] is its hash, and any further keys are the
-- chunks of the record at hand. Fields of the hash:
--   format, number, commit, summary, ttl, expires   the head and its listing
--   base, snapshot                                  the snapshot's number and the snapshot
--   record:N, commit:N                              each record since, and its commit
--   the key of each committed chunk                 the last number that needs it
--   traffic:EPOCH                                   its bytes in and out
local session = KEYS[1]

local function now()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local format, head, ttl, expires =
  unpack(redis.call('HMGET', session, 'format', 'commit', 'ttl', 'expires'))
if format and tonumber(format) > FORMAT then
  return redis.error_reply('FORMAT ' .. format)
end
expires = tonumber(expires)
local live = head and not (expires and expires <= now())

-- Returns an error if a chunk in KEYS is absent or has another size. The sizes end ARGV.
local function missing_chunk()
  for i = 2, #KEYS do
    local size = tonumber(ARGV[#ARGV - #KEYS + i])
    if redis.call('STRLEN', KEYS[i]) ~= size or redis.call('EXISTS', KEYS[i]) == 0 then
      return redis.error_reply('NOCHUNK ' .. KEYS[i])
    end
  end
end

-- Commits the chunks in KEYS until a snapshot covers `number`. For a snapshot's own chunks, pass
-- its number + 1, so that only a later snapshot drops them.
local function keep_chunks(number)
  for i = 2, #KEYS do
    local needed = tonumber(redis.call('HGET', session, KEYS[i])) or 0
    redis.call('HSET', session, KEYS[i], math.max(needed, number))
    redis.call('PERSIST', KEYS[i])
  end
end

