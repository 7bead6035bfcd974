-- Gives each staged chunk a new lifetime, and returns the keys of those that are gone.
local gone = {}
for _, chunk in ipairs(KEYS) do
  local left = redis.call('PTTL', chunk)
  if left == -2 then gone[#gone + 1] = chunk end
  if left >= 0 then redis.call('PEXPIRE', chunk, ARGV[1]) end
end
return gone
