-- Starts a journal, in place of an expired one if need be. Returns 0 if another is live, else 1.
local number, commit, snapshot, summary, new_ttl = unpack(ARGV, 1, 5)
if live then
  -- This may be a resend of the call that created it.
  return redis.call('HGET', session, 'commit:' .. number) == commit and 1 or 0
end
local refusal = remove_session() or missing_chunk()
if refusal then return refusal end

redis.call('HSET', session, 'format', FORMAT, 'base', number, 'snapshot', snapshot,
  'number', number, 'commit', commit, 'commit:' .. number, commit,
  'summary', summary, 'ttl', new_ttl, 'expires', new_ttl == '' and '' or now() + new_ttl)
keep_chunks(number + 1)
return 1
