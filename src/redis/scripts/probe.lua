-- Checks that the server would run the scripts: it is writable, has memory, and allows each command
-- from ARGV[2] on. KEYS[1] is a scratch key, and is gone again afterwards. Returns the server's time and
-- the number of keys that it has evicted. That is -1 unless ARGV[1] is 1 and `INFO` is allowed.

local key = KEYS[1]
local ARGUMENTS = {
  TIME = {},
  SET = { key, 1, 'PX', 1000 },
  MGET = { key },
  DEL = { key },
  ZADD = { key, 1, 'a' },
  ZSCORE = { key, 'a' },
  ZRANGE = { key, 0, 0 },
  ZRANGEBYSCORE = { key, 0, 0 },
  ZREVRANGEBYSCORE = { key, 0, 0 },
  PEXPIREAT = { key, 1 },
  ZREM = { key, 'a' },
}

for i = 2, #ARGV do
  local command = ARGV[i]
  local result = redis.pcall(command, unpack(ARGUMENTS[command]))
  if type(result) == 'table' and result.err then
    redis.pcall('DEL', key)
    return redis.error_reply('ERR ' .. command .. ' failed: ' .. result.err)
  end
end

-- From Redis 7 on, a script can ask for its permissions without leaving a denial in the log.
local _, evicted = pcall(function()
  local may_ask = ARGV[1] == '1' and (not redis.acl_check_cmd or redis.acl_check_cmd('INFO', 'stats'))
  return may_ask and redis.call('INFO', 'stats'):match('evicted_keys:(%d+)')
end)
local time = redis.call('TIME')
return { tonumber(time[1]), tonumber(time[2]), tonumber(evicted or -1) or -1 }
