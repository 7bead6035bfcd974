-- Returns the head's number and commit, the snapshot's number, `after`, and the records that follow
-- it. If the journal cannot continue from `after`, that is false and the snapshot comes first.
if not live then return false end
local after, budget = tonumber(ARGV[1]), tonumber(ARGV[2])
local numbers = redis.call('HMGET', session, 'number', 'base')
local last, base = tonumber(numbers[1]), tonumber(numbers[2])
local can_continue = after and base <= after and after <= last

local reply = {last, head, base, can_continue and after or false}
if not can_continue then reply[5] = redis.call('HGET', session, 'snapshot') end
for number = (can_continue and after or base) + 1, last do
  local record = redis.call('HGET', session, 'record:' .. number)
  reply[#reply + 1] = record
  budget = budget - (record and #record or budget)
  if budget <= 0 then break end
end
return reply
