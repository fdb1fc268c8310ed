-- Windows and lock-outs. This file comes first in the same script as rate.lua.
--
-- A key's *extras* are one MessagePack list: the time of writing, the end of its lock-out, its
-- windows, what requests that have ended kept of its windows and of its buckets, and the time of its
-- last reset with the time until which that matters.
-- A window is a list too: 1 for a calendar or 0 for a sliding one, its usual length, 1 if the last
-- quota had it, its entries, and its bounds. Entries are pairs of an expiry and a cost, in order of expiry.
-- The bounds tell which charges are in it: those that were made from the first bound on, and were due
-- from the second on.
-- All times are Unix microseconds. Version 0.1 reads past the reset and the bounds. It drops the one and
-- lets the others go stale, so bounds count only beside a reset, which is {0, 0} if there was none.

-- Globals are slow to reach in Redis's sandbox.
local pack, unpack_at, unpack, sub, format = struct.pack, struct.unpack, unpack, string.sub, string.format
local max, min, ceil, floor, call, KEYS = math.max, math.min, math.ceil, math.floor, redis.call, KEYS

local time = call('TIME')
local now = time[1] * 1e6 + time[2]

-- Making these functions takes time, so a call that has only buckets does not.
local function load_windows()
  local W, MAX_ENTRIES, MOST = {}, 32, 2 ^ 52
  local WRITTEN, LOCKED_UNTIL, WINDOWS, KEPT_WINDOWS, KEPT_BUCKETS, RESET = 1, 2, 3, 4, 5, 6
  local CALENDAR, LENGTH, ACTIVE, ENTRIES, BOUNDS = 1, 2, 3, 4, 5
  local FIRST_MADE, FIRST_DUE = 1, 2
  local LOCKS_EXPECTED, LOCKS_IGNORED = 1, 2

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

  -- `rule` may be nil, and then a calendar takes tokens only for a period that it has begun.
  local function take(window, rule, at, made, cost)
    local entries = window[ENTRIES]
    if cost <= 0 then return end
    if #entries == 0 then window[BOUNDS] = { min(made, now), 0 } end
    -- A period that has begun keeps its end, even if the billing day has changed since.
    for i = 1, window[CALENDAR] == 1 and #entries or 0, 2 do
      if entries[i] > at then
        entries[i + 1] = min(MOST, entries[i + 1] + cost)
        return
      end
    end
    if not rule and window[CALENDAR] == 1 then return end
    local n, expiry = #entries, rule and expiry_of(rule, at) or at + window[LENGTH]
    if expiry <= now then return end
    local is_full, i = n >= 2 * MAX_ENTRIES, n + 1
    while i > 1 and entries[i - 2] >= expiry do i = i - 2 end
    if is_full and i > n and expiry - entries[n - 3] <= window[LENGTH] / MAX_ENTRIES then i = n - 1 end
    if i < n and (is_full or entries[i] == expiry) then
      entries[i], entries[i + 1] = max(expiry, entries[i]), min(MOST, entries[i + 1] + cost)
      return
    end
    table.insert(entries, i, min(MOST, cost))
    table.insert(entries, i, expiry)
    if is_full then
      -- Merges the entry whose tokens lose the least by staying until the next one expires.
      local best, least = 1, math.huge
      for i = 1, n, 2 do
        local loss = 1.0 * entries[i + 1] * (entries[i + 2] - entries[i])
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

  -- The least expiry of an entry that holds this charge, or false if the window does not count it.
  local function least_expiry(window, rule, at, made)
    local bounds, is_calendar = made > 0 and window[BOUNDS], window[CALENDAR] == 1
    -- The period of the charge may end on an earlier billing day than the rule has now.
    local expiry = at + (is_calendar and 1 or window[LENGTH])
    if bounds then return made >= bounds[FIRST_MADE] and at >= bounds[FIRST_DUE] and expiry end
    return (is_calendar and rule and expiry_of(rule, at) or expiry) > now and expiry
  end

  -- `at` is 0 if the caller does not know when `charged` was taken.
  local function put_back(window, rule, at, made, charged, refund)
    local entries, first = window[ENTRIES], nil
    if at > 0 then
      local expiry = least_expiry(window, rule, at, made)
      if not expiry then return end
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
  local function refresh(windows, step, are_bounds_stale)
    for index = #windows, 1, -1 do
      local window = windows[index]
      local old, live = window[ENTRIES], {}
      if are_bounds_stale then window[BOUNDS] = nil end
      local bounds = window[BOUNDS]
      for i = 1, #old, 2 do
        local expiry = old[i] - step
        if window[CALENDAR] == 1 then expiry = min(old[i], max(expiry, now + window[LENGTH])) end
        if expiry > now then
          live[#live + 1], live[#live + 2] = expiry, old[i + 1]
        elseif bounds then
          bounds[FIRST_DUE] = max(bounds[FIRST_DUE], window[CALENDAR] == 1 and expiry or expiry - window[LENGTH] + 1)
        end
      end
      window[ENTRIES] = live
      if #live == 0 and window[ACTIVE] == 0 then table.remove(windows, index) end
    end
  end

  local function parse(stored)
    local extras = cmsgpack.unpack(stored)
    local step = max(0, extras[WRITTEN] - now)
    extras.changed = step > 0
    extras[LOCKED_UNTIL] = extras[LOCKED_UNTIL] - step
    -- After a step, times no longer tell which of two charges is the older.
    local are_bounds_stale = step > 0 or not extras[RESET]
    if are_bounds_stale or extras[RESET][2] <= now then extras[RESET] = { 0, 0 } end
    refresh(extras[WINDOWS], step, are_bounds_stale)
    refresh(extras[KEPT_WINDOWS], step, are_bounds_stale)
    return extras
  end

  function W.read(stored)
    local ok, extras = pcall(parse, stored)
    return ok and extras or { now, 0, {}, {}, {}, { 0, 0 } }
  end

  -- What `old` has used, under another rule.
  local function converted(old, rule)
    local window = { rule.calendar, rule.length, 1, {} }
    if old[CALENDAR] + rule.calendar == 0 then
      for k, n in ipairs(old[ENTRIES]) do window[ENTRIES][k] = n + k % 2 * (rule.length - old[LENGTH]) end
    else
      take(window, rule, now, now, used(old[ENTRIES]))
    end
    window[BOUNDS] = old[BOUNDS] and { unpack(old[BOUNDS]) }
    refresh({ window }, 0)
    return window
  end

  -- The window for each rule. A rule takes the window of its kind and length. Failing that, it
  -- starts with what the last quota had used of a window that this one lacks. No window is dropped,
  -- so switching plans wipes nothing.
  local function choose(windows, rules, is_preview)
    local chosen, taken = {}, {}
    for pass = 1, 2 do
      for i, rule in ipairs(rules) do
        for j, old in ipairs(windows) do
          local same = old[CALENDAR] == rule.calendar and old[LENGTH] == rule.length
          if not chosen[i] and not taken[j] and (same or pass == 2 and old[ACTIVE] == 1) then
            chosen[i], taken[j] = same and old or converted(old, rule), same and 'whole' or 'copied'
          end
        end
      end
    end
    for i, rule in ipairs(rules) do chosen[i] = chosen[i] or { rule.calendar, rule.length, 1, {} } end
    if is_preview or #rules == 0 then return chosen end
    -- The chosen windows go last, in the order of their rules, which is how the next quota takes them over.
    for j = #windows, 1, -1 do
      windows[j][ACTIVE] = 0
      if taken[j] == 'whole' then table.remove(windows, j) end
    end
    for _, window in ipairs(chosen) do windows[#windows + 1], window[ACTIVE] = window, 1 end
    return chosen
  end

  local function rule_for(window, rules)
    for _, rule in ipairs(rules) do
      if rule.calendar == window[CALENDAR] and rule.length == window[LENGTH] then return rule end
    end
  end

  -- Whether the windows in use are exactly those of `rules`.
  local function are_active(windows, rules)
    local count = 0
    for _, window in ipairs(windows) do
      if window[ACTIVE] == 1 then
        if not rule_for(window, rules) then return false end
        count = count + 1
      end
    end
    return count == #rules
  end

  -- Charges every window that is in use or not yet empty, so that none misses what another plan has granted.
  local function take_from_all(windows, rules, at, made, cost)
    for _, window in ipairs(windows) do
      if window[ACTIVE] == 1 or #window[ENTRIES] > 0 then take(window, rule_for(window, rules), at, made, cost) end
    end
  end

  -- A *view* is a key's extras with the rules of one operation. This moves the key to those rules.
  function W.follow(view)
    local extras = view.extras
    extras.changed = extras.changed or #view.rules > 0 and not are_active(extras[WINDOWS], view.rules)
    view.chosen = choose(extras[WINDOWS], view.rules)
  end

  -- Shows the key under those rules, and leaves it on its plan.
  function W.preview(view)
    view.chosen = choose(view.extras[WINDOWS], view.rules, true)
    return view
  end

  function W.are_used(view)
    for _, window in ipairs(view.extras[WINDOWS]) do
      if #window[ENTRIES] > 0 then return true end
    end
    return false
  end

  function W.are_as_ruled(view)
    for _, window in ipairs(view.extras[WINDOWS]) do
      if window[ACTIVE] == 1 and #window[ENTRIES] > 0 and not rule_for(window, view.rules) then return false end
    end
    return true
  end

  function W.was_reset_since(view, made)
    return made > 0 and made < view.extras[RESET][1]
  end

  function W.locked_for(view)
    return view.locks ~= LOCKS_IGNORED and max(0, view.extras[LOCKED_UNTIL] - now) or 0
  end

  -- Lengthens `wait` and lowers `times` to what the windows allow.
  function W.check(view, cost, wait, times)
    for i, rule in ipairs(view.rules) do
      local room = rule.count - used(view.chosen[i][ENTRIES])
      if room < cost then
        wait, times = max(wait, due(view.chosen[i][ENTRIES], rule, cost) - now), 1
      else
        times = min(times, floor(room / cost))
      end
    end
    return wait, times
  end

  function W.take(view, at, made, cost)
    if #view.rules == 0 then return end
    take_from_all(view.extras[WINDOWS], view.rules, at, made, cost)
    view.extras.changed = true
  end

  -- Charges `tokens` more, or refunds them, on whichever plan the key is.
  function W.correct(view, at, made, charged, tokens)
    local windows = view.extras[WINDOWS]
    if tokens > 0 then
      if not W.are_used(view) then W.follow(view) end
      take_from_all(windows, view.rules, at > 0 and at or now, made > 0 and made or now, tokens)
    else
      for _, window in ipairs(windows) do put_back(window, rule_for(window, view.rules), at, made, charged, -tokens) end
    end
    view.extras.changed = view.extras.changed or #windows > 0
  end

  -- Charges the window of each rule what `tokens_for` says, and those of other plans the most of that.
  function W.charge_each(view, tokens_for)
    if #view.rules == 0 then return end
    W.follow(view)
    local most = 0
    for i, rule in ipairs(view.rules) do
      take(view.chosen[i], rule, now, now, ceil(tokens_for(i)))
      most = max(most, ceil(tokens_for(i)))
    end
    for _, window in ipairs(view.extras[WINDOWS]) do
      if window[ACTIVE] == 0 then take(window, nil, now, now, most) end
    end
    view.extras.changed = true
  end

  function W.available(view, least)
    for i, rule in ipairs(view.rules) do least = min(least, max(0, rule.count - used(view.chosen[i][ENTRIES]))) end
    return W.locked_for(view) > 0 and 0 or least
  end

  function W.report(view, cost)
    local report = ''
    for i, rule in ipairs(view.rules) do
      local entries = view.chosen[i][ENTRIES]
      local first, freed = due(entries, rule, cost)
      report = report .. pack('<dddd', first - now, freed, (entries[#entries - 1] or now) - now, used(entries))
    end
    return report
  end

  -- Counts a request that has ended, and locks the key out if another `attempt` would not fit beside such requests.
  function W.keep(view, rates, at, cost, lock, attempt)
    local extras, is_spent = view.extras, false
    local chosen = choose(extras[KEPT_WINDOWS], view.rules)
    for _, window in ipairs(#chosen > 0 and extras[KEPT_WINDOWS] or {}) do
      local rule = rule_for(window, view.rules)
      if not rule or expiry_of(rule, at) > now then take(window, rule, at, now, cost) end
    end
    for i, window in ipairs(chosen) do
      is_spent = is_spent or used(window[ENTRIES]) + attempt > view.rules[i].count
    end
    -- For a bucket it keeps the time at which it would be full.
    local full_at = extras[KEPT_BUCKETS]
    for i, r in ipairs(rates) do
      full_at[i] = max(full_at[i] or 0, at) + ceil(cost * r.unit / r.rate)
      is_spent = is_spent or (full_at[i] - at) * r.rate > (r.burst - attempt) * r.unit + r.rate * r.burst
    end
    if is_spent and extras[LOCKED_UNTIL] <= now then extras[LOCKED_UNTIL] = now + lock end
    extras.changed = true
  end

  -- When nothing in the extras matters any more.
  local function unused_from(extras)
    local time = max(extras[LOCKED_UNTIL], extras[RESET][2])
    for _, windows in ipairs({ extras[WINDOWS], extras[KEPT_WINDOWS] }) do
      for _, window in ipairs(windows) do time = max(time, window[ENTRIES][#window[ENTRIES] - 1] or 0) end
    end
    for _, full_at in ipairs(extras[KEPT_BUCKETS]) do time = max(time, full_at) end
    return time
  end

  -- Buckets and lock-outs have no bounds, so for them the reset is remembered while its charges would count.
  function W.forget_charges(view, until_buckets_are_full)
    local extras = view.extras
    local matters_until = view.locks == LOCKS_EXPECTED and unused_from(extras) or extras[RESET][2]
    extras[RESET] = { now, max(matters_until, now + ceil(until_buckets_are_full)) }
    extras[LOCKED_UNTIL], extras[KEPT_WINDOWS], extras[KEPT_BUCKETS] = 0, {}, {}
    extras.changed = true
  end

  function W.reset(view, until_buckets_are_full)
    W.forget_charges(view, until_buckets_are_full)
    view.extras[WINDOWS] = {}
  end

  -- Sets the windows in use, beside buckets whose longest period is `longest`. Returns the longest of all.
  function W.set_used(view, count, longest)
    local windows = view.extras[WINDOWS]
    for _, window in ipairs(windows) do longest = max(longest, window[ACTIVE] * window[LENGTH]) end
    for _, window in ipairs(windows) do
      local entries = window[ENTRIES]
      if window[ACTIVE] == 1 and (window[LENGTH] >= longest or used(entries) > count) then
        window[ENTRIES], window[BOUNDS] = {}, { now, 0 }
        -- A period that has begun keeps its end, and the rule may not even be known.
        if window[CALENDAR] == 1 and count > 0 and #entries > 0 then
          window[ENTRIES] = { entries[1], count }
        else
          take(window, rule_for(window, view.rules), now, now, count)
        end
      end
    end
    return longest
  end

  -- Returns the value to store and for how long it is needed.
  function W.write(extras)
    local function trimmed(windows)
      local kept = {}
      for i = #windows, 1, -1 do
        if windows[i][ACTIVE] == 1 or #kept < 4 and #windows[i][ENTRIES] > 0 then table.insert(kept, 1, windows[i]) end
      end
      return kept
    end
    local windows, kept = trimmed(extras[WINDOWS]), trimmed(extras[KEPT_WINDOWS])
    local value = cmsgpack.pack({ now, extras[LOCKED_UNTIL], windows, kept, extras[KEPT_BUCKETS], extras[RESET] })
    return value, unused_from(extras) - now
  end

  return W
end

