-- Returns the number and commit of the session's latest record, and its summary.
if not live then return false end
local number, summary = unpack(redis.call('HMGET', session, 'number', 'summary'))
return {tonumber(number) or 0, head, summary or ''}
