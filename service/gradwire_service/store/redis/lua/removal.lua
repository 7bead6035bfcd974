-- The committed chunks that nothing after `number` needs, or an error while a migrating slot has
-- them on two nodes. They are not among KEYS, so the Cluster has not checked that for us.
local function chunks_up_to(number)
  local chunks, cursor = {}, '0'
  repeat
    local page = redis.call('HSCAN', session, cursor, 'MATCH', session .. '*', 'COUNT', 1e6)
    for i = 1, #page[2], 2 do
      local chunk, needed = page[2][i], tonumber(page[2][i + 1])
      if type(redis.pcall('EXISTS', session, chunk)) ~= 'number' then
        return redis.error_reply('TRYAGAIN The session is moving between nodes')
      end
      if needed <= number then chunks[#chunks + 1] = chunk end
    end
    cursor = page[1]
  until cursor == '0'
  return chunks
end

-- Returns an error if it removed nothing.
local function remove_session()
  local chunks = chunks_up_to(math.huge)
  if chunks.err then return chunks end
  for _, chunk in ipairs(chunks) do redis.call('UNLINK', chunk) end
  redis.call('UNLINK', session)
end

