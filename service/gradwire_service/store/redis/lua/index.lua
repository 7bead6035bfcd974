-- The list of sessions, and when each is due to be checked; see index.py. It follows charges.lua
-- in one script. ARGV[1] names the operation. Times are in milliseconds from now.
local function list(session)
  redis.call('SET', format, FORMAT, 'NX')
  redis.call('ZADD', sessions, 0, session)
end

function operations.announce(session, intent, grace)
  list(session)
  redis.call('ZADD', due, now + grace, intent)
end

function operations.present(session, expires_in)
  list(session)
  if expires_in == '' then
    redis.call('ZREM', due, session)
  else
    redis.call('ZADD', due, now + expires_in, session)
  end
end

function operations.absent(session)
  withdraw_promise(session)
  withdraw_charge(session)
  redis.call('ZREM', sessions, session)
  redis.call('ZREM', due, session)
  if redis.call('EXISTS', sessions) == 0 then
    redis.call('DEL', format, promises, owed, largest, charges, charged, usage)
  end
end

-- Returns each owner that sorts before `last`. It skips over their sessions, since ";" follows ":".
function operations.owners(last)
  local owners, start = {}, '-'
  while true do
    local first = redis.call('ZRANGE', sessions, start, '(' .. last, 'BYLEX', 'LIMIT', 0, 1)[1]
    if not first then return owners end
    owners[#owners + 1] = first:match('^[^:]*')
    start = '[' .. owners[#owners] .. ';'
  end
end

-- Returns due entries, and postpones them rather than removing them, in case the caller dies.
function operations.take_due(limit, grace)
  drop_orphans()
  drop_orphaned_charges()
  local taken = redis.call('ZRANGE', due, '-inf', now, 'BYSCORE', 'LIMIT', 0, limit)
  for _, entry in ipairs(taken) do redis.call('ZADD', due, now + grace, entry) end
  return taken
end

local found = redis.call('GET', format)
if found and tonumber(found) > FORMAT then return redis.error_reply('FORMAT ' .. found) end
return operations[ARGV[1]](unpack(ARGV, 2))
