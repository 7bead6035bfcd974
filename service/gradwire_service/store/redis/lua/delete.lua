local channel, news = ARGV[1], ARGV[2]
local refusal = remove_session()
if refusal then return refusal end
if not live then return 0 end
redis.call('PUBLISH', channel, news)
return 1
