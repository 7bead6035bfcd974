-- Returns the commit of the session's latest record.
return live and head or false
