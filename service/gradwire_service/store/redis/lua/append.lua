-- Returns 1 if it stored the record, 2 if one with that number and commit was there already, and 0
-- if the head has moved or the session is gone.
-- Returns -1 if the time to live would change: the caller then leaves an intent in the index, and
-- calls again with `indexed` set.
local number, commit, record, summary, new_ttl, parent, channel, wakeup, indexed =
  unpack(ARGV, 1, 9)
if not live then return 0 end
if head ~= parent then
  return redis.call('HGET', session, 'commit:' .. number) == commit and 2 or 0
end
if new_ttl ~= ttl and indexed == '' then return -1 end
local refusal = missing_chunk()
if refusal then return refusal end

redis.call('HSET', session, 'record:' .. number, record,
  'number', number, 'commit', commit, 'commit:' .. number, commit,
  'summary', summary, 'ttl', new_ttl, 'expires', new_ttl == '' and '' or now() + new_ttl)
keep_chunks(number)
if wakeup ~= '' then redis.call('PUBLISH', channel, wakeup) end
return 1
