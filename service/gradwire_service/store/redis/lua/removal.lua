-- Returns the committed chunks that nothing after `number` needs, or an error if a slot migration
-- has put some on another node. The Cluster checks only KEYS for that, and these are not in KEYS.
local function chunks_up_to(number)
  local chunks = {}
  for _, field in ipairs(redis.call('HKEYS', session)) do
    if field:find(session, 1, true) and tonumber(redis.call('HGET', session, field)) <= number then
      if type(redis.pcall('EXISTS', session, field)) ~= 'number' then
        return redis.error_reply('TRYAGAIN The session is moving between nodes')
      end
      chunks[#chunks + 1] = field
    end
  end
  return chunks
end

-- Returns an error if it removed nothing.
local function remove_session()
  local chunks = chunks_up_to(math.huge)
  if chunks.err then return chunks end
  for _, chunk in ipairs(chunks) do redis.call('UNLINK', chunk) end
  redis.call('UNLINK', session)
end

