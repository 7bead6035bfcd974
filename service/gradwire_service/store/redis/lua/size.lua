-- Returns the bytes of the session's records and chunks, less any that a migration has moved away.
local size = 0
for _, field in ipairs(redis.call('HKEYS', session)) do
  if field:find(session, 1, true) then
    size = size + (tonumber(redis.pcall('STRLEN', field)) or 0)
  else
    size = size + redis.call('HSTRLEN', session, field)
  end
end
return size
