-- What each name's sessions count for; see charges.py. It follows accounts.lua in one script.
--   charges    session -> "bytes number commit"
--   charged    each session that has a charge, in order
--   usage      owner -> the sum of its charges
--   holds      token -> "expires session bytes"
local charges, charged, usage, holds = unpack(KEYS, 8)

local function owner_of(session) return session:match('^[^:]*') end

-- The range of an owner's sessions in a sorted set, since ";" follows ":".
local function range_of(owner) return '[' .. owner .. ':', '(' .. owner .. ';' end

local function charge_of(session)
  return (redis.call('HGET', charges, session) or ''):match('^(%d+) (%d+)')
end

local function withdraw_charge(session)
  local bytes, owner = charge_of(session), owner_of(session)
  if not bytes then return end
  if bytes ~= '0' and redis.call('HINCRBY', usage, owner, '-' .. bytes) <= 0 then
    redis.call('HDEL', usage, owner)
  end
  redis.call('HDEL', charges, session)
  redis.call('ZREM', charged, session)
end

local function drop_orphaned_charges()
  if redis.call('ZCARD', charged) > redis.call('ZCARD', sessions) then
    for _, session in ipairs(redis.call('ZDIFF', 2, charged, sessions)) do
      withdraw_charge(session)
    end
  end
end

-- The largest live hold on each of the owner's sessions.
local function held_by(owner)
  local fields, held = redis.call('HGETALL', holds), {}
  for i = 1, #fields, 2 do
    local expires, session, bytes = fields[i + 1]:match('(%d+) (%S+) (%d+)')
    if tonumber(expires) <= now then
      redis.call('HDEL', holds, fields[i])
    elseif owner_of(session) == owner then
      held[session] = math.max(held[session] or 0, tonumber(bytes))
    end
  end
  return held
end

local function usage_of(owner, held)
  local count = redis.call('ZLEXCOUNT', sessions, range_of(owner))
  local covered = redis.call('ZLEXCOUNT', charged, range_of(owner))
  local total = tonumber(redis.call('HGET', usage, owner)) or 0
  for session, bytes in pairs(held) do
    local charge = tonumber((charge_of(session)))
    if not redis.call('ZSCORE', sessions, session) then count = count + 1 end
    if not charge then covered = covered + 1 end
    total = total + math.max(0, bytes - (charge or 0))
  end
  return {count, total, count - covered}
end

function operations.usage(owner)
  return usage_of(owner, held_by(owner))
end

function operations.hold(session, token, bytes, lifetime, most_sessions, most_bytes)
  local held = held_by(owner_of(session))
  local before = usage_of(owner_of(session), held)
  local more_sessions = (held[session] or redis.call('ZSCORE', sessions, session)) and 0 or 1
  local counted = math.max(held[session] or 0, tonumber((charge_of(session))) or 0)
  local more_bytes = math.max(0, bytes - counted)
  local function fits(total, more, most)
    return more == 0 or most == '' or total + more <= tonumber(most)
  end
  if not (fits(before[1], more_sessions, most_sessions)
      and fits(before[2], more_bytes, most_bytes)) then
    return {0, before, more_sessions, more_bytes}
  end
  redis.call('HSET', holds, token, string.format('%d %s %s', now + lifetime, session, bytes))
  redis.call('PEXPIRE', holds, lifetime)
  return {1, before, more_sessions, more_bytes}
end

function operations.release_hold(token)
  redis.call('HDEL', holds, token)
end

function operations.charge(session, entry, up_to)
  local _, number = charge_of(session)
  if number and tonumber(number) > tonumber(up_to) then return end
  withdraw_charge(session)
  if not redis.call('ZSCORE', sessions, session) then return end
  redis.call('HSET', charges, session, entry)
  redis.call('ZADD', charged, 0, session)
  local bytes = entry:match('^%d+')
  if bytes ~= '0' then redis.call('HINCRBY', usage, owner_of(session), bytes) end
end

function operations.charges(...)
  return redis.call('HMGET', charges, ...)
end

function operations.prune_charges(owner)
  local first, last = range_of(owner)
  for _, session in ipairs(redis.call('ZRANGE', charged, first, last, 'BYLEX')) do
    if not redis.call('ZSCORE', sessions, session) then withdraw_charge(session) end
  end
end

