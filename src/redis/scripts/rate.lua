-- Rate limits. The last key remembers this call. ARGV[1] is little-endian doubles. It starts with the
-- call's serial number, how many milliseconds to remember it for, and a flag to repeat in the answer.
-- Then come the operations, of which only a TAKE without windows can have several keys. Each is:
--   the numbers of its last and its first key, the number of the key with its windows or 0 (its pause comes next),
--   repeats, verb, cost, argument, what it knows of lock-outs, n, m,
--   n times (period, unit, rate, burst), m times the seven numbers of a window.
-- Unless it is a TAKE, four more arguments follow, and then the charge that it is about: the time at
-- which that was made or 0, and a flag each for whether it has gone to buckets and to windows.
-- A token is `unit` units, and a microsecond earns `rate` of them.
-- Nothing is written until every operation has been decided.

local TAKE, SETTLE, UNDO, CHARGE, KEEP, PEEK, RESET, UNDO_LATE, PAUSE, SET_USED = 0, 1, 2, 3, 4, 5, 6, 7, 8, 9
local MOST, UNDECIDED = 2 ^ 53, 2
-- Formats, by the number of buckets.
local ANSWER = { [0] = '<dddd', '<ddddd', '<dddddd', '<ddddddd', '<dddddddd' }
local STORED = { '<dddc0', '<ddddc0', '<dddddc0', '<ddddddc0' }

local ops, values = ARGV[1], call('MGET', unpack(KEYS))
local serial, memory, flag, at = unpack_at('<ddd', ops)
local record = values[#KEYS]
if record and #record >= 24 and unpack_at('<d', record) >= serial then return record end

local parsed = {}
local function rates_of(quota)
  local rates = parsed[quota]
  if not rates then
    rates = {}
    for i = 1, #quota / 32 do
      local period, unit, rate, burst = unpack_at('<dddd', quota, i * 32 - 31)
      rates[i] = { period = period, unit = unit, rate = rate, burst = burst }
      rates.unusable = rates.unusable or not (unit >= 1 and rate > 0 and burst >= 0 and unit + rate + burst < 1 / 0)
    end
    parsed[quota] = rates
  end
  return rates
end

-- A balance holds, for each rate, the units that it is short of full. An absent key is full.
local function read(stored, quota)
  local n = stored and (#stored - 16) / 40 or 0
  local stored_quota = n >= 1 and n <= 4 and n % 1 == 0 and sub(stored, 17 + 8 * n)
  local rates = stored_quota and rates_of(stored_quota)
  if not rates or rates.unusable then
    rates = rates_of(quota)
    local balance = { nil, nil, quota = quota, rates = rates, keep = 0, changed = false }
    for i = 1, #rates do balance[i] = 0 end
    return balance
  end
  local written, keep, owed = unpack_at('<ddd', stored)
  -- After a backward step the refill goes on from the new time, so the step earns nothing.
  local elapsed = now > written and now - written or 0
  keep = keep > elapsed and keep - elapsed or 0
  local balance = { 0, nil, quota = stored_quota, rates = rates, keep = keep, changed = now < written }
  for i = 1, n do
    owed = (i == 1 and owed or unpack_at('<d', stored, 9 + 8 * i)) - elapsed * rates[i].rate
    balance[i] = owed > 0 and owed or 0
  end
  return balance
end

-- Whether it is no different from an absent key. After a change of quota that waits until the old
-- bucket would have refilled, or going back and forth between two bursts would mint the difference.
local function is_idle(balance)
  if balance.keep > 0 then return false end
  for _, owed in ipairs(balance) do
    if owed > 0 then return false end
  end
  return true
end

local function until_full(balance)
  local rates, longest = balance.rates, 0
  for i = 1, #rates do
    local time = balance[i] / rates[i].rate
    if time > longest then longest = time end
  end
  return longest
end

-- The same balances under another quota, capped at its bursts. Rates with the same period pair
-- up, then the others in order. An idle balance, or a rate that is left over, starts full.
local function converted(balance, quota)
  local old, new, idle = balance.rates, rates_of(quota), is_idle(balance)
  local result, heirs, taken = { quota = quota, rates = new, keep = balance.keep }, {}, {}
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
      local units = balance[heirs[i]]
      if was.unit ~= r.unit then units = ceil(units * r.unit / was.unit) end
      result[i] = min(MOST, max(0, units + (r.burst - was.burst) * r.unit))
    end
  end
  result.changed = balance.changed or not idle
  return result
end

local W

local function paused_for(windows)
  return max(0, windows.extras.paused_until - now)
end

local function fastest(balance)
  local best, index
  for i, r in ipairs(balance.rates) do
    if not best or r.rate / r.unit > best.rate / best.unit then best, index = r, i end
  end
  return best, index
end

-- Leaves the fastest bucket one token at the end of a pause. So callers resume at the steady rate, and an
-- operation that does not read the pause still obeys it.
local function hold_back(balance, windows)
  local r, i = fastest(balance)
  if r and paused_for(windows) > 0 then
    balance[i] = min(MOST, max(balance[i], paused_for(windows) * r.rate + (r.burst - 1) * r.unit))
    balance.changed = true
  end
end

local function answer(balance, windows, times, granted, wait, cost)
  local n = #balance.rates
  local report = windows and pack('<dd', W.locked_for(windows), paused_for(windows)) .. W.report(windows, cost) or ''
  return pack(ANSWER[n], times, 2 + n + #report / 8, granted, wait, unpack(balance)) .. report
end

-- Decides as many of `repeats` equal requests as get the same answer. Returns it, and how many.
local function take(balance, windows, cost, max_wait, repeats)
  local rates, wait, times = balance.rates, 0, repeats
  for i = 1, #rates do
    local r = rates[i]
    local room, units = r.burst * r.unit - balance[i], cost * r.unit
    if room < units then
      wait, times = max(wait, ceil((units - room) / r.rate)), 1
    elseif room < units * times then
      times = floor(room / units)
    end
  end
  local locked_for = 0
  if windows then
    wait, times = W.check(windows, cost, wait, times)
    wait, locked_for = max(wait, paused_for(windows)), W.locked_for(windows)
  end
  if wait > max_wait or locked_for > 0 then
    return answer(balance, windows, repeats, 0, min(MOST, max(wait, locked_for)), cost), repeats
  end
  for i = 1, #rates do
    local r, owed = rates[i], balance[i]
    if wait > 0 then owed = max(owed, (wait - 1) * r.rate) end
    owed = owed + times * cost * r.unit
    balance[i], balance.changed = owed < MOST and owed or MOST, true
  end
  if windows then W.take(windows, now + wait, now, times * cost) end
  return answer(balance, windows, times, 1, wait, cost), times
end

-- Charges each bucket what `tokens_for` says, or refunds it.
local function add(balance, tokens_for)
  for i, r in ipairs(balance.rates) do
    balance[i], balance.changed = min(MOST, max(0, balance[i] + ceil(tokens_for(i, r) * r.unit))), true
  end
end

-- Whether an operation concerns the key's buckets and its windows, and whether the key is on its quota.
local function kinds_of(stored, windows, quota, more)
  if more[6] == 1 or more[7] == 1 then return more[6] == 1, more[7] == 1, true end
  -- The caller does not know the key's plan. The key is on the default unless it shows signs of another.
  local is_on_default = (is_idle(stored) or stored.quota == quota) and W.are_as_ruled(windows)
  return is_on_default or not is_idle(stored), is_on_default or W.are_used(windows), is_on_default
end

-- Makes `count` what is used of the longest quota. The others are only ever lowered.
local function set_used(stored, windows, quota, count, more)
  local has_buckets, has_windows, is_on_quota = kinds_of(stored, windows, quota, more)
  local was_full_in, longest = until_full(stored), 0
  -- Under a quota without buckets, an idle balance is only left over from an earlier plan.
  local rates = has_buckets and (quota ~= '' or not is_idle(stored)) and stored.rates or {}
  for _, r in ipairs(rates) do longest = max(longest, r.period) end
  if is_on_quota then W.follow(windows) end
  if has_windows and (#windows.rules > 0 or not is_on_quota) then longest = W.set_used(windows, count, longest) end
  for i, r in ipairs(rates) do
    local units = min(MOST, count * r.unit)
    stored[i], stored.changed = r.period >= longest and units or min(stored[i], units), true
  end
  W.forget_charges(windows, max(was_full_in, until_full(stored)))
end

-- Corrects a charge by `tokens`. `to_buckets` says how much each bucket gets back or is charged.
local function correct(stored, windows, quota, at, charged, tokens, more, to_buckets)
  local serial = more[5]
  if tokens < 0 and W.was_reset_since(windows, serial) then return end
  local has_buckets, has_windows = kinds_of(stored, windows, quota, more)
  if has_buckets then add(stored, to_buckets) end
  if has_windows then W.correct(windows, at, serial, charged, tokens) end
end

-- Everything but a TAKE. The `stored` balance is that of whichever plan the key is on.
local function adjust(verb, stored, windows, quota, cost, argument, more)
  local function as_planned()
    if quota == '' then return read(nil, quota) end
    return stored.quota == quota and stored or converted(stored, quota)
  end
  local n = #as_planned().rates
  if verb == SETTLE then
    correct(stored, windows, quota, argument, more[1], cost, more, function() return cost end)
  elseif verb == UNDO or verb == UNDO_LATE then
    -- What would have overflowed the bucket since stays spent, and so does what later bookings need.
    correct(stored, windows, quota, argument, cost, -cost, more, function(i, r)
      local overflow = max(0, now - argument - (more[i] or 0))
      local booked = max(0, (stored[i] - r.burst * r.unit) / r.rate - max(0, argument - now) - 1)
      if verb == UNDO_LATE then booked = 0 end
      return -max(0, cost - (overflow + booked) * r.rate / r.unit)
    end)
  elseif verb == CHARGE then
    if n > 0 then add(stored, function(i) return more[min(i, n)] end) end
    W.charge_each(windows, function(i) return more[n + i] end)
  elseif verb == KEEP and not W.was_reset_since(windows, more[5]) then
    W.keep(windows, as_planned().rates, argument, cost, more[1], more[2])
  elseif verb == RESET then
    local is_on_windows_alone = more[6] == 0 and more[7] == 1
    W.reset(windows, is_on_windows_alone and 0 or until_full(stored))
    add(stored, function() return -MOST end)
    stored.keep, windows.extras.paused_until = 0, 0
  elseif verb == SET_USED then
    set_used(stored, windows, quota, cost, more)
  elseif verb == PAUSE then
    windows.extras.paused_until = max(windows.extras.paused_until, argument)
  elseif verb == PEEK then
    local shown, least = argument == 1 and as_planned() or stored, paused_for(windows) > 0 and 0 or MOST
    for i, r in ipairs(shown.rates) do least = min(least, max(0, r.burst - ceil(shown[i] / r.unit))) end
    return answer(as_planned(), W.preview(windows), 1, 0, W.available(windows, least), 0)
  end
  hold_back(stored, windows)
  return answer(as_planned(), W.preview(windows), 1, 0, 0, 0)
end

local function stored_pause(w)
  return tonumber(values[w + 1] or 0) or 0
end

local balances, extras, answers = {}, {}, { pack('<ddd', serial, flag, now) }
while at <= #ops do
  local last, first, w, repeats, verb, cost, argument, locks, n, m, rest = unpack_at('<dddddddddd', ops, at)
  at = rest + 32 * n
  local quota, windows, more = sub(ops, rest, at - 1), nil, nil
  if w > 0 then
    W = W or load_windows()
    extras[w] = extras[w] or W.read(values[w])
    extras[w].paused_until = extras[w].paused_until or stored_pause(w)
    windows = { extras = extras[w], rules = W.rules(ops, at, m), locks = locks }
    at = at + 56 * m
  end
  if verb ~= TAKE then
    more = { unpack_at('<ddddddd', ops, at) }
    at = table.remove(more)
  end
  for k = first, last do
    local balance, left = balances[k] or read(values[k], quota), repeats
    if n > 0 and balance.quota ~= quota and (verb == TAKE or verb == SET_USED and argument == 1 or is_idle(balance)) then
      -- Another rate would stretch the debt that stands for a pause, so the caller must send the pause's key.
      local r, i = fastest(balance)
      if not windows and not is_idle(balance) and balance[i] > (r.burst - 1) * r.unit then
        answers[#answers + 1], left = answer(read(nil, quota), nil, repeats, UNDECIDED, 0), 0
      else
        if r and windows and paused_for(windows) > 0 then balance[i] = min(balance[i], r.burst * r.unit) end
        balance = converted(balance, quota)
      end
    end
    balances[k] = balance
    if verb == TAKE then
      -- The buckets of an earlier plan are left as they are.
      if n == 0 then balance = read(nil, quota) end
      if windows then
        W.follow(windows)
        hold_back(balance, windows)
      end
      while left > 0 do
        local taken, times = take(balance, windows, cost, argument, left)
        answers[#answers + 1], left = taken, left - times
      end
    else
      for _ = 1, repeats do
        answers[#answers + 1] = adjust(verb, balance, windows, quota, cost, argument, more)
      end
    end
  end
end

-- This write comes first, so a server that takes no writes fails the call before it changes anything.
record = table.concat(answers)
call('SET', KEYS[#KEYS], record, 'PX', memory)

local function store(key, value, micros)
  if micros > 0 then
    -- Expiry counts from a clock in whole milliseconds, which can be almost one behind.
    call('SET', key, value, 'PX', format('%d', floor((micros < MOST and micros or MOST) / 1000) + 2))
  else
    call('DEL', key)
  end
end

for k, balance in pairs(balances) do
  if balance.changed then
    local n, keep, lifetime = #balance.rates, balance.keep, until_full(balance)
    balance[n + 1] = balance.quota
    store(KEYS[k], n > 0 and pack(STORED[n], now, keep, unpack(balance)), keep > lifetime and keep or lifetime)
  end
end
for w, value in pairs(extras) do
  if value.changed then store(KEYS[w], W.write(value)) end
  if value.paused_until ~= stored_pause(w) then
    store(KEYS[w + 1], format('%.0f', value.paused_until), value.paused_until - now)
  end
end
return record
