-- Removes the session, even an expired one. Returns 1 if it was live.
-- With `wanted`, it does so only if that commit is the head, or is the one at `number`.
local channel, wakeup, wanted, number = unpack(ARGV)
if wanted and wanted ~= head then
  if not number or redis.call('HGET', session, 'commit:' .. number) ~= wanted then return 0 end
end
local refusal = remove_session()
if refusal then return refusal end
if not live then return 0 end
redis.call('PUBLISH', channel, wakeup)
return 1
