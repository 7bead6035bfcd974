-- Returns the snapshot's commit, and how many records follow it.
if not live then return false end
local number, base = unpack(redis.call('HMGET', session, 'number', 'base'))
return {redis.call('HGET', session, 'commit:' .. base) or '', number - base}
