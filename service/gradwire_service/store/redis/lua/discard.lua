for _, chunk in ipairs(KEYS) do
  if redis.call('PTTL', chunk) >= 0 then redis.call('UNLINK', chunk) end -- Only staged ones expire.
end
