-- Windows and lock-outs. This file comes first in the same script as rate.lua.
--
-- A key's *extras* are one MessagePack list: the time of writing, the end of its lock-out, its
-- windows, and then what requests that have ended kept of its windows and of its buckets.
-- A window is a list too: 1 for a calendar or 0 for a sliding one, its usual length, 1 if the last
-- quota had it, and its entries. Those are pairs of an expiry and a cost, in order of expiry.
-- All times are Unix microseconds.

-- Globals are slow to reach in Redis's sandbox.
local pack, unpack_at, unpack, sub, format = struct.pack, struct.unpack, unpack, string.sub, string.format
local max, min, ceil, floor, call, KEYS = math.max, math.min, math.ceil, math.floor, redis.call, KEYS

local time = call('TIME')
local now = time[1] * 1e6 + time[2]

-- Making these functions takes time, so a call that has only buckets does not.
local function load_windows()
  local W, MAX_ENTRIES, MOST = {}, 32, 2 ^ 52
  local WRITTEN, LOCKED_UNTIL, WINDOWS, KEPT_WINDOWS, KEPT_BUCKETS = 1, 2, 3, 4, 5
  local CALENDAR, LENGTH, ACTIVE, ENTRIES = 1, 2, 3, 4

  function W.rules(ops, at, count)
    local rules = {}
    for i = 1, count do
      local calendar, length, limit, a, b, c, d = unpack_at('<ddddddd', ops, at + 56 * (i - 1))
      rules[i] = { calendar = calendar, length = length, count = limit, boundaries = { a, b, c, d } }
    end
    return rules
  end

  -- When a charge that is made `at` stops counting.
  local function expiry_of(rule, at)
    if rule.calendar == 0 then return at + rule.length end
    local boundaries, length = rule.boundaries, rule.length
    for i = 2, 4 do
      if at >= boundaries[i - 1] and at < boundaries[i] then return boundaries[i] end
    end
    -- The replica's clock is more than a period away from ours.
    local nearest = at < boundaries[1] and boundaries[1] or boundaries[4]
    return nearest + (floor((at - nearest) / length) + 1) * length
  end

  local function used(entries)
    local sum = 0
    for i = 2, #entries, 2 do sum = sum + entries[i] end
    return sum
  end

  -- When `cost` fits, and how much will have expired by then.
  local function due(entries, rule, cost)
    local excess, freed = used(entries) + cost - rule.count, 0
    for i = 1, excess > 0 and #entries or 0, 2 do
      freed = freed + entries[i + 1]
      if freed >= excess or i == #entries - 1 then return entries[i], freed end
    end
    return now, 0
  end

  local function take(entries, rule, at, cost)
    if cost <= 0 then return end
    -- A period that has begun keeps its end, even if the billing day has changed since.
    for i = 1, rule.calendar == 1 and #entries or 0, 2 do
      if entries[i] > at then
        entries[i + 1] = min(MOST, entries[i + 1] + cost)
        return
      end
    end
    local n, expiry = #entries, expiry_of(rule, at)
    local is_full = n >= 2 * MAX_ENTRIES
    if n > 0 and (entries[n - 1] >= expiry or is_full and expiry - entries[n - 3] <= rule.length / MAX_ENTRIES) then
      entries[n - 1], entries[n] = max(expiry, entries[n - 1]), min(MOST, entries[n] + cost)
      return
    end
    entries[n + 1], entries[n + 2] = expiry, min(MOST, cost)
    if is_full then
      -- Merges the entry whose tokens lose the least by staying until the next one expires.
      local best, least = 1, math.huge
      for i = 1, n, 2 do
        local loss = entries[i + 1] * (entries[i + 2] - entries[i])
        if loss < least then best, least = i, loss end
      end
      entries[best + 3] = entries[best + 3] + entries[best + 1]
      table.remove(entries, best)
      table.remove(entries, best)
    end
  end

  -- Takes as much of `refund` out of entry `i` as it holds, and returns the rest.
  local function drain(entries, i, refund)
    local returned = min(refund, entries[i + 1])
    entries[i + 1] = entries[i + 1] - returned
    if entries[i + 1] == 0 then
      table.remove(entries, i)
      table.remove(entries, i)
    end
    return refund - returned
  end

  -- `at` is 0 if the caller does not know when `charged` was taken.
  local function put_back(entries, rule, at, charged, refund)
    local first
    if at > 0 then
      local expiry = expiry_of(rule, at)
      if expiry <= now then return end
      first = #entries + 1
      while first > 1 and entries[first - 2] >= expiry do first = first - 2 end
    else
      for i = #entries - 1, 1, -2 do
        if not first and entries[i + 1] >= charged then first = i end
      end
      if not first and charged > used(entries) then return end
      first = first or 1
    end
    -- A refund without a time may have emptied this charge's entry in place of its own, older one.
    while refund > 0 and #entries > 0 do
      refund = drain(entries, min(first, #entries - 1), refund)
    end
  end

  -- Drops what has expired. `step` is how far the server's clock has gone back.
  local function refresh(windows, step)
    for _, window in ipairs(windows) do
      local old, live = window[ENTRIES], {}
      for i = 1, #old, 2 do
        local expiry = old[i] - step
        if window[CALENDAR] == 1 then expiry = min(old[i], max(expiry, now + window[LENGTH])) end
        if expiry > now then live[#live + 1], live[#live + 2] = expiry, old[i + 1] end
      end
      window[ENTRIES] = live
    end
  end

  local function parse(stored)
    local extras = cmsgpack.unpack(stored)
    local step = max(0, extras[WRITTEN] - now)
    extras.changed = step > 0
    extras[LOCKED_UNTIL] = extras[LOCKED_UNTIL] - step
    refresh(extras[WINDOWS], step)
    refresh(extras[KEPT_WINDOWS], step)
    return extras
  end

  function W.read(stored)
    local ok, extras = pcall(parse, stored)
    return ok and extras or { now, 0, {}, {}, {} }
  end

  -- The entries for each rule. A rule takes the window of its kind and length. Failing that, it
  -- starts with what the last quota had used of a window that this one lacks. No window is dropped,
  -- so switching plans wipes nothing.
  local function choose(windows, rules, is_preview)
    local chosen, taken = {}, {}
    for pass = 1, 2 do
      for i, rule in ipairs(rules) do
        for j, old in ipairs(windows) do
          local same = old[CALENDAR] == rule.calendar and old[LENGTH] == rule.length
          if not chosen[i] and not taken[j] and (same or pass == 2 and old[ACTIVE] == 1) then
            chosen[i], taken[j] = old, true
            if not same then
              local entries = {}
              if old[CALENDAR] + rule.calendar == 0 then
                for k, n in ipairs(old[ENTRIES]) do entries[k] = n + k % 2 * (rule.length - old[LENGTH]) end
              else
                take(entries, rule, now, used(old[ENTRIES]))
              end
              chosen[i] = { rule.calendar, rule.length, 0, entries, is_new = true }
              refresh({ chosen[i] }, 0)
            end
          end
        end
      end
    end
    for _, window in ipairs(not is_preview and #rules > 0 and windows or {}) do window[ACTIVE] = 0 end
    for i, rule in ipairs(rules) do
      local window = chosen[i] or { rule.calendar, rule.length, 0, {}, is_new = true }
      if not is_preview then
        if window.is_new then windows[#windows + 1], window.is_new = window, nil end
        window[ACTIVE] = 1
      end
      chosen[i] = window[ENTRIES]
    end
    return chosen
  end

  function W.open(extras, rules, is_preview)
    return { extras = extras, rules = rules, entries = choose(extras[WINDOWS], rules, is_preview) }
  end

  function W.locked_for(view)
    return max(0, view.extras[LOCKED_UNTIL] - now)
  end

  -- Lengthens `wait` and lowers `times` to what the windows allow.
  function W.check(view, cost, wait, times)
    for i, rule in ipairs(view.rules) do
      local room = rule.count - used(view.entries[i])
      if room < cost then
        wait, times = max(wait, due(view.entries[i], rule, cost) - now), 1
      else
        times = min(times, floor(room / cost))
      end
    end
    return wait, times
  end

  -- Charges each window what `tokens_for` says, or refunds it.
  function W.add(view, at, charged, tokens_for)
    for i, rule in ipairs(view.rules) do
      local tokens = tokens_for(i)
      if tokens > 0 then
        take(view.entries[i], rule, max(at, now), ceil(tokens))
      else
        put_back(view.entries[i], rule, at, charged or -tokens, floor(-tokens))
      end
      view.extras.changed = true
    end
  end

  function W.available(view, least)
    for i, rule in ipairs(view.rules) do least = min(least, max(0, rule.count - used(view.entries[i]))) end
    return W.locked_for(view) > 0 and 0 or least
  end

  function W.report(view, cost)
    local report = ''
    for i, rule in ipairs(view.rules) do
      local entries = view.entries[i]
      local first, freed = due(entries, rule, cost)
      report = report .. pack('<dddd', first - now, freed, (entries[#entries - 1] or now) - now, used(entries))
    end
    return report
  end

  -- Counts a request that has ended, and locks the key out if such requests have used up the quota.
  function W.keep(view, rates, at, cost, lock)
    local extras, is_spent = view.extras, false
    for i, entries in ipairs(choose(extras[KEPT_WINDOWS], view.rules)) do
      local rule = view.rules[i]
      if expiry_of(rule, at) > now then take(entries, rule, at, cost) end
      is_spent = is_spent or used(entries) >= rule.count
    end
    -- For a bucket it keeps the time at which it would be full.
    local full_at = extras[KEPT_BUCKETS]
    for i, r in ipairs(rates) do
      full_at[i] = max(full_at[i] or 0, at) + ceil(cost * r.unit / r.rate)
      is_spent = is_spent or (full_at[i] - at) * r.rate > (r.burst - 1) * r.unit + r.rate * r.burst
    end
    if is_spent and extras[LOCKED_UNTIL] <= now then extras[LOCKED_UNTIL] = now + lock end
    extras.changed = true
  end

  function W.reset(extras)
    extras[LOCKED_UNTIL], extras[WINDOWS], extras[KEPT_WINDOWS], extras[KEPT_BUCKETS] = 0, {}, {}, {}
    extras.changed = true
  end

  -- Returns the value to store and when it is no longer needed.
  function W.write(extras)
    local until_unused = extras[LOCKED_UNTIL]
    local function without_empty(windows)
      local kept = {}
      for i = #windows, 1, -1 do
        local entries = windows[i][ENTRIES]
        if #entries > 0 and (#kept < 4 or windows[i][ACTIVE] == 1) then
          table.insert(kept, 1, windows[i])
          until_unused = max(until_unused, entries[#entries - 1])
        end
      end
      return kept
    end
    for _, full_at in ipairs(extras[KEPT_BUCKETS]) do until_unused = max(until_unused, full_at) end
    local windows, kept = without_empty(extras[WINDOWS]), without_empty(extras[KEPT_WINDOWS])
    return cmsgpack.pack({ now, extras[LOCKED_UNTIL], windows, kept, extras[KEPT_BUCKETS] }), until_unused - now
  end

  return W
end

