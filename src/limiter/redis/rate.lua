-- Token buckets. ARGV[1] is a run of operations, each as little-endian doubles:
--   key number, repeats, verb, cost, argument, n, and n times: period, unit, rate, burst.
-- A token is `unit` units and a microsecond earns `rate` of them, so all is in whole numbers.
-- Nothing is written until every operation has been decided.

local TAKE, SETTLE, CANCEL, PEEK, RESET = 0, 1, 2, 3, 4
local MOST = 2 ^ 53
-- Formats by the number of rates.
local ANSWER = { '<ddddd', '<dddddd', '<ddddddd', '<dddddddd' }
local STORED = { '<dddc0', '<ddddc0', '<dddddc0', '<ddddddc0' }
-- Globals are slow to reach in Redis's sandbox.
local pack, unpack_at, unpack, sub, format = struct.pack, struct.unpack, unpack, string.sub, string.format
local max, min, ceil, call, KEYS = math.max, math.min, math.ceil, redis.call, KEYS

local time = call('TIME')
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
local function read(stored, quota)
  if not stored or #stored % 40 ~= 16 then
    local rates = rates_of(quota)
    local account = { 0, nil, quota = quota, rates = rates, keep = 0, changed = false }
    for i = 2, #rates do account[i] = 0 end
    return account
  end
  local n, written, keep, owed = (#stored - 16) / 40, unpack_at('<ddd', stored)
  quota = sub(stored, 17 + 8 * n)
  -- After a backward step the refill goes on from the new time, so the step earns nothing.
  local rates, elapsed = rates_of(quota), now > written and now - written or 0
  keep = keep > elapsed and keep - elapsed or 0
  local account = { 0, nil, quota = quota, rates = rates, keep = keep, changed = now < written }
  for i = 1, n do
    owed = (i == 1 and owed or unpack_at('<d', stored, 9 + 8 * i)) - elapsed * rates[i].rate
    account[i] = owed > 0 and owed or 0
  end
  return account
end

-- Whether it is no different from an absent key. After a change of quota that waits until the old
-- bucket would have refilled, or going back and forth between two bursts would mint the difference.
local function is_idle(account)
  if account.keep > 0 then return false end
  for _, owed in ipairs(account) do
    if owed > 0 then return false end
  end
  return true
end

-- The same balances under another quota, capped at its bursts. Rates with the same period pair
-- up, then the others in order. An idle account, or a rate that is left over, starts full.
local function converted(account, quota)
  local old, new, idle = account.rates, rates_of(quota), is_idle(account)
  local result, heirs, taken = { quota = quota, rates = new, keep = account.keep }, {}, {}
  for j = 1, idle and 0 or #old do
    result.keep = max(result.keep, ceil(old[j].burst * old[j].unit / old[j].rate))
  end
  for pass = 1, idle and 0 or 2 do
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
  result.changed = account.changed or not idle
  return result
end

-- Decides as many of `repeats` equal requests as get the same answer. Returns it, and how many.
local function take(account, rates, cost, max_wait, repeats)
  local wait, times = 0, repeats
  for i = 1, #rates do
    local r = rates[i]
    local room, units = r.burst * r.unit - account[i], cost * r.unit
    if room < units then
      wait, times = max(wait, ceil((units - room) / r.rate)), 1
    elseif room < units * times then
      times = math.floor(room / units)
    end
  end
  local admitted = wait <= max_wait
  for i = 1, admitted and #rates or 0 do
    local r, owed = rates[i], account[i]
    if wait > 0 then owed = max(owed, (wait - 1) * r.rate) end
    owed = owed + times * cost * r.unit
    account[i], account.changed = owed < MOST and owed or MOST, true
  end
  times = admitted and times or repeats
  return pack(ANSWER[#rates], times, 2 + #rates, admitted and 1 or 0, wait, unpack(account)), times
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
  for i, r in ipairs(account.rates) do
    least = min(least, max(0, r.burst - ceil(account[i] / r.unit)))
  end
  return least
end

local ops, at, accounts, answers, nothing = ARGV[1], 1, {}, {}, pack('<dd', 1, 0)
local values = call('MGET', unpack(KEYS))
while at <= #ops do
  local k, repeats, verb, cost, argument, n, rest = unpack_at('<dddddd', ops, at)
  at = rest + 32 * n
  local quota = sub(ops, rest, at - 1)
  local account = accounts[k] or read(values[k], quota)
  if account.quota ~= quota and (verb == TAKE or is_idle(account)) then
    account = converted(account, quota)
  end
  local rates = account.rates
  while repeats > 0 do
    local answer, times = nothing, 1
    if verb == TAKE then
      answer, times = take(account, rates, cost, argument, repeats)
    elseif verb == SETTLE then
      add(account, rates, cost)
    elseif verb == CANCEL and is_last(account, rates, argument) then
      add(account, rates, -cost)
    elseif verb == PEEK then
      answer = pack('<ddd', 1, 1, available(argument == 1 and converted(account, quota) or account))
    elseif verb == RESET then
      add(account, rates, -MOST)
      account.keep = 0
    end
    answers[#answers + 1], repeats = answer, repeats - times
  end
  accounts[k] = account
end

for k = 1, #accounts do
  local account = accounts[k]
  if account.changed then
    local rates, until_full = account.rates, account.keep
    for i = 1, #rates do
      local time = account[i] / rates[i].rate
      if time > until_full then until_full = time end
    end
    if until_full > 0 then
      account[#rates + 1] = account.quota
      local stored = pack(STORED[#rates], now, account.keep, unpack(account))
      -- Expiry counts from a clock in whole milliseconds, which can be almost one behind.
      call('SET', KEYS[k], stored, 'PX', format('%d', until_full / 1000 + 2))
    else
      call('DEL', KEYS[k])
    end
  end
end
return table.concat(answers)
