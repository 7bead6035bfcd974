-- Removes the session, even an expired one. Returns 1 if it was live.
local channel, wakeup = ARGV[1], ARGV[2]
local refusal = remove_session()
if refusal then return refusal end
if not live then return 0 end
redis.call('PUBLISH', channel, wakeup)
return 1
