-- Reservations of space: a promise for each session, and a claim for each write under way.
-- This file, charges.lua and index.lua run as one script. A claim's place is its order of arrival.
--   promises   session -> "slot owed snapshot journal stored commit"
--   owed       slot -> the sum of its sessions' owed
--   largest    each promised session, scored by its snapshot
--   claims     name -> "place expires slot bytes"
local format, sessions, due, promises, owed, largest, claims = unpack(KEYS)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local operations = {}

local function withdraw_promise(session)
  local slot, bytes = (redis.call('HGET', promises, session) or ''):match('^(%d+) (%d+)')
  if not slot then return end
  if redis.call('HINCRBY', owed, slot, '-' .. bytes) <= 0 then redis.call('HDEL', owed, slot) end
  redis.call('HDEL', promises, session)
  redis.call('ZREM', largest, session)
end

-- Drops the promises that release 0.1.0 leaves behind when it deletes a session.
-- Returns how many sessions have no promise.
local function drop_orphans()
  local count = redis.call('ZCARD', sessions)
  if redis.call('ZCARD', largest) > count then
    for _, session in ipairs(redis.call('ZDIFF', 2, largest, sessions)) do
      withdraw_promise(session)
    end
  end
  return count - redis.call('ZCARD', largest)
end

local function live_claims()
  local fields, found = redis.call('HGETALL', claims), {}
  for i = 1, #fields, 2 do
    local place, expires, slot, bytes = fields[i + 1]:match('(%d+) (%d+) (%d+) (%d+)')
    if tonumber(expires) > now then
      found[#found + 1] = {tonumber(place), fields[i], slot, bytes}
    else
      redis.call('HDEL', claims, fields[i])
    end
  end
  return found
end

function operations.promise(session, entry)
  withdraw_promise(session)
  if not redis.call('ZSCORE', sessions, session) then return end
  local slot, bytes, snapshot = entry:match('^(%d+) (%d+) (%d+)')
  redis.call('HSET', promises, session, entry)
  redis.call('HINCRBY', owed, slot, bytes)
  redis.call('ZADD', largest, snapshot, session)
end

function operations.promises(start, limit)
  local page = redis.call('ZRANGE', sessions, start, '+', 'BYLEX', 'LIMIT', 0, limit)
  for i, session in ipairs(page) do page[i] = {session, redis.call('HGET', promises, session)} end
  return page
end

function operations.claim(name, slot, bytes, lifetime)
  local own, last = nil, 0
  for _, claim in ipairs(live_claims()) do
    own, last = claim[2] == name and claim[1] or own, math.max(last, claim[1])
  end
  local entry = string.format('%d %d %s %s', own or last + 1, now + lifetime, slot, bytes)
  redis.call('HSET', claims, name, entry)
  redis.call('PEXPIRE', claims, lifetime)
end

function operations.totals()
  local unpromised = drop_orphans()
  local top = redis.call('ZRANGE', largest, -1, -1, 'WITHSCORES')[2]
  return {redis.call('HGETALL', owed), tonumber(top) or 0, live_claims(), unpromised}
end

