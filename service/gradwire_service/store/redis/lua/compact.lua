-- Replaces the snapshot, and drops the records and chunks that it covers. Returns 1 if stored.
local number, commit, snapshot = tonumber(ARGV[1]), ARGV[2], ARGV[3]
if not live or redis.call('HGET', session, 'commit:' .. number) ~= commit then return 0 end
local base = tonumber(redis.call('HGET', session, 'base'))
if number == base then
  -- A resend, or another process took the same snapshot first.
  return redis.call('HGET', session, 'snapshot') == snapshot and 1 or 0
end
local covered = chunks_up_to(number)
local refusal = covered.err and covered or missing_chunk()
if refusal then return refusal end

redis.call('HSET', session, 'base', number, 'snapshot', snapshot)
keep_chunks(number + 1)
local fields, previous = {}, string.format('%d', base)
for dropped = base + 1, number do
  local digits = string.format('%d', dropped)
  fields[#fields + 1], fields[#fields + 2] = 'record:' .. digits, 'commit:' .. previous
  previous = digits
  if #fields == 1000 or dropped == number then -- Lua unpacks only a few thousand values at once.
    redis.call('HDEL', session, unpack(fields))
    fields = {}
  end
end
for _, chunk in ipairs(covered) do
  if tonumber(redis.call('HGET', session, chunk)) <= number then -- The new snapshot may reuse it.
    redis.call('HDEL', session, chunk)
    redis.call('UNLINK', chunk)
  end
end
return 1
