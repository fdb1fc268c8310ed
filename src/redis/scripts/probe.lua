-- Checks that the server would run the scripts: it is writable, has memory, and allows each command
-- in ARGV. KEYS[1] is a scratch key, and is gone again afterwards. Returns the server's time.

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

for _, command in ipairs(ARGV) do
  local result = redis.pcall(command, unpack(ARGUMENTS[command]))
  if type(result) == 'table' and result.err then
    redis.pcall('DEL', key)
    return redis.error_reply('ERR ' .. command .. ' failed: ' .. result.err)
  end
end
local time = redis.call('TIME')
return { tonumber(time[1]), tonumber(time[2]) }
