-- Adds to the session's bytes in and out. The last writer's token shows a resend.
local field, token, more_in, more_out = unpack(ARGV)
if not live then return end
local stored = redis.call('HGET', session, field) or '0 0 '
local bytes_in, bytes_out, last = stored:match('(%d+) (%d+) (.*)')
if last == token then return end
local totals = string.format('%d %d %s', bytes_in + more_in, bytes_out + more_out, token)
redis.call('HSET', session, field, totals)
