-- Leases that each have a cost. ARGV[1] is a run of operations, each as little-endian doubles:
--   key number, repeats, verb, owner, serial, cost, limit, lease time in milliseconds.
-- Repeating one changes nothing. Each is answered with its repeats and one number.
-- A key is one sorted set, whose scores tell its three kinds of member apart:
--   a lease    "owner-serial:cost"           its expiry, in Unix milliseconds
--   the total  "held"                        minus the cost of all leases
--   a waiter   "owner-serial:cost:expiry"    minus its arrival, in Unix microseconds

local TRY, WAIT, RENEW, RELEASE, PEEK = 0, 1, 2, 3, 4
-- A waiter asks again far sooner than this, unless it is dead.
local PATIENCE = 250

local time = redis.call('TIME')
local micros = time[1] * 1e6 + time[2]
local now = math.floor(micros / 1000)

local function open(key)
  local total = redis.pcall('ZSCORE', key, 'held')
  if type(total) == 'table' then
    -- A key of another type fails its own operations, and no others.
    if total.err:find('WRONGTYPE') then return { unusable = true } end
    error(total)
  end
  local pool = { key = key, held = -(total or 0), waiters = {} }
  for _, lease in ipairs(redis.call('ZRANGEBYSCORE', key, '(0', now)) do
    redis.call('ZREM', key, lease)
    pool.held, pool.changed = pool.held - lease:match(':(%d+)$'), true
  end
  local found = redis.call('ZREVRANGEBYSCORE', key, -1e15, '-inf', 'WITHSCORES')
  for i = 1, #found, 2 do
    local name, cost, expiry = found[i]:match('^(.*:(%d+)):(%d+)$')
    if tonumber(expiry) > now then
      local waiter = { member = found[i], name = name, cost = tonumber(cost), score = found[i + 1] }
      pool.waiters[#pool.waiters + 1] = waiter
    else
      redis.call('ZREM', key, found[i])
    end
  end
  return pool
end

-- Takes a waiter out of the set. Returns the cost ahead of it, its place, and its record.
local function unqueue(pool, name)
  local ahead = 0
  for place, waiter in ipairs(pool.waiters) do
    if waiter.name == name then
      redis.call('ZREM', pool.key, waiter.member)
      return ahead, place, table.remove(pool.waiters, place)
    end
    ahead = ahead + waiter.cost
  end
  return ahead, #pool.waiters + 1
end

local function hold(pool, name, cost, lease_time)
  pool.held = pool.held + cost * redis.call('ZADD', pool.key, now + lease_time, name)
  pool.changed = true
end

local function acquire(pool, name, cost, limit, lease_time, waits)
  local ahead, place, waiter = unqueue(pool, name)
  -- A command can be sent twice, and must then get the same answer.
  if pool.held + ahead + cost <= limit or redis.call('ZSCORE', pool.key, name) then
    hold(pool, name, cost, lease_time)
    return 1
  end
  if waits then
    waiter = waiter or { name = name, cost = cost, score = -micros }
    waiter.member = string.format('%s:%.0f', name, now + PATIENCE)
    redis.call('ZADD', pool.key, waiter.score, waiter.member)
    table.insert(pool.waiters, place, waiter)
    pool.changed = true
  end
  return 0
end

local ops, at, pools, answers = ARGV[1], 1, {}, {}
while at <= #ops do
  local k, repeats, verb, owner, serial, cost, limit, lease_time, rest =
    struct.unpack('<dddddddd', ops, at)
  local pool, name = pools[k] or open(KEYS[k]), string.format('%.0f-%.0f:%.0f', owner, serial, cost)
  local answer = 0
  if pool.unusable then
    answer = -1
  elseif verb == TRY or verb == WAIT then
    answer = acquire(pool, name, cost, limit, lease_time, verb == WAIT)
  elseif verb == RENEW then
    -- The work is running, so a lease that Redis has lost comes back even above the limit.
    hold(pool, name, cost, lease_time)
  elseif verb == RELEASE then
    unqueue(pool, name)
    pool.held, pool.changed = pool.held - cost * redis.call('ZREM', pool.key, name), true
  elseif verb == PEEK then
    answer = pool.held
  end
  at, pools[k], answers[#answers + 1] = rest, pool, struct.pack('<dd', repeats, answer)
end

for _, pool in pairs(pools) do
  if pool.changed and pool.held <= 0 and #pool.waiters == 0 then
    redis.call('DEL', pool.key)
  elseif pool.changed then
    redis.call('ZADD', pool.key, -pool.held, 'held')
    local last = tonumber(redis.call('ZRANGE', pool.key, -1, -1, 'WITHSCORES')[2])
    redis.call('PEXPIREAT', pool.key, math.max(last, now + PATIENCE))
  end
end
return table.concat(answers)
