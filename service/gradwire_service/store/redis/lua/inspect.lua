-- Returns the summary, the time to live and what is left of it. An expired session is removed.
if not live then return head and remove_session() or false end
return {redis.call('HGET', session, 'summary'), ttl, expires and expires - now() or false}
