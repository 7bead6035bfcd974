if not live then return false end
local after, budget = tonumber(ARGV[1]), tonumber(ARGV[2])
local numbers = redis.call('HMGET', session, 'number', 'base')
local last, base = tonumber(numbers[1]), tonumber(numbers[2])
local goes_on = after and base <= after and after <= last

local reply = {last, head, base, goes_on and after or false}
if not goes_on then reply[5] = redis.call('HGET', session, 'snapshot') end
for number = (goes_on and after or base) + 1, last do
  local record = redis.call('HGET', session, 'record:' .. number)
  reply[#reply + 1] = record
  budget = budget - (record and #record or budget)
  if budget <= 0 then break end
end
return reply
