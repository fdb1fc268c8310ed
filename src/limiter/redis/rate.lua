-- Token buckets. ARGV[1] is a run of operations, each as little-endian doubles:
--   key number, verb, cost, argument, n, and n times: period, unit, rate, burst.
-- A token is `unit` units and a microsecond earns `rate` of them, so all is in whole numbers.
-- Nothing is written until every operation has been decided.

local TAKE, SETTLE, CANCEL, PEEK, RESET = 0, 1, 2, 3, 4
local MOST = 2 ^ 53
local pack, unpack_at, max, min, ceil = struct.pack, struct.unpack, math.max, math.min, math.ceil

local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

local parsed = {}
local function rates_of(quota)
  local rates = parsed[quota]
  if not rates then
    rates = {}
    for i = 1, #quota / 32 do
      local period, unit, rate, burst = unpack_at('<dddd', quota, i * 32 - 31)
      rates[i] = { period = period, unit = unit, rate = rate, burst = burst }
    end
    parsed[quota] = rates
  end
  return rates
end

-- An account holds, for each rate, the units that it is short of full. An absent key is full.
local function read(key)
  local account, stored = { quota = '' }, redis.call('GET', key)
  if stored and #stored % 40 == 8 then
    local n = (#stored - 8) / 40
    -- After a backward step the refill goes on from the new time, so the step earns nothing.
    local elapsed = max(0, now - unpack_at('<d', stored))
    account.quota = stored:sub(9 + 8 * n)
    for i, r in ipairs(rates_of(account.quota)) do
      account[i] = max(0, unpack_at('<d', stored, 1 + 8 * i) - elapsed * r.rate)
    end
    account.changed = now < unpack_at('<d', stored)
  end
  return account
end

local function is_full(account)
  for _, owed in ipairs(account) do
    if owed > 0 then return false end
  end
  return true
end

-- The same balances under another quota, capped at its bursts. Rates with the same period pair
-- up, then the others in order. A full account, or a rate that is left over, starts full.
local function converted(account, quota)
  local old, new, full = rates_of(account.quota), rates_of(quota), is_full(account)
  local result, heirs, taken = { quota = quota }, {}, {}
  for pass = 1, full and 0 or 2 do
    for i = 1, #new do
      for j = 1, #old do
        if not heirs[i] and not taken[j] and (pass == 2 or new[i].period == old[j].period) then
          heirs[i], taken[j] = j, true
        end
      end
    end
  end
  for i, r in ipairs(new) do
    local was = old[heirs[i] or 0]
    result[i] = 0
    if was then
      local units = account[heirs[i]]
      if was.unit ~= r.unit then units = ceil(units * r.unit / was.unit) end
      result[i] = min(MOST, max(0, units + (r.burst - was.burst) * r.unit))
    end
  end
  result.changed = account.changed or not full
  return result
end

local function take(account, rates, cost, max_wait)
  local wait, owed = 0, ''
  for i = 1, #rates do
    local r = rates[i]
    wait = max(wait, ceil((account[i] - (r.burst - cost) * r.unit) / r.rate))
  end
  local admitted = wait <= max_wait
  for i = 1, #rates do
    if admitted then
      local r = rates[i]
      account[i] = min(MOST, max(account[i], (wait - 1) * r.rate) + cost * r.unit)
      account.changed = true
    end
    owed = owed .. pack('<d', account[i])
  end
  return pack('<ddd', 2 + #rates, admitted and 1 or 0, wait) .. owed
end

local function add(account, rates, cost)
  for i, r in ipairs(rates) do
    account[i] = min(MOST, max(0, account[i] + cost * r.unit))
  end
  account.changed = true
end

-- Whether no booking is later than one that is due in `wait`, and so none rests on it.
local function is_last(account, rates, wait)
  for i, r in ipairs(rates) do
    if account[i] - r.burst * r.unit > wait * r.rate then return false end
  end
  return true
end

local function available(account)
  local least = MOST
  for i, r in ipairs(rates_of(account.quota)) do
    least = min(least, max(0, r.burst - ceil(account[i] / r.unit)))
  end
  return least
end

local ops, at, accounts, answers, nothing = ARGV[1], 1, {}, {}, pack('<d', 0)
while at <= #ops do
  local k, verb, cost, argument, n, rest = unpack_at('<ddddd', ops, at)
  at = rest + 32 * n
  local quota, account, answer = ops:sub(rest, at - 1), accounts[k] or read(KEYS[k]), nothing
  if account.quota ~= quota and (verb == TAKE or is_full(account)) then
    account = converted(account, quota)
  end
  local rates = rates_of(account.quota)
  if verb == TAKE then
    answer = take(account, rates, cost, argument)
  elseif verb == SETTLE then
    add(account, rates, cost)
  elseif verb == CANCEL and is_last(account, rates, argument) then
    add(account, rates, -cost)
  elseif verb == PEEK then
    answer = pack('<dd', 1, available(argument == 1 and converted(account, quota) or account))
  elseif verb == RESET then
    add(account, rates, -MOST)
  end
  accounts[k], answers[#answers + 1] = account, answer
end

for k, account in ipairs(accounts) do
  if account.changed then
    local stored, until_full = pack('<d', now), 0
    for i, r in ipairs(rates_of(account.quota)) do
      stored = stored .. pack('<d', account[i])
      until_full = max(until_full, account[i] / r.rate)
    end
    if until_full > 0 then
      -- Expiry counts from a clock in whole milliseconds, which can be almost one behind.
      redis.call('SET', KEYS[k], stored .. account.quota, 'PX', ceil(until_full / 1000) + 1)
    else
      redis.call('DEL', KEYS[k])
    end
  end
end
return table.concat(answers)
