-- Counts the replicas of each limit in KEYS. ARGV[1] has three little-endian doubles for each key, and so
-- has the answer: the round in which the caller was last counted, the size of the fleet, and the end of a
-- pause in Unix microseconds.
-- A key holds five: a round, the replicas counted in it and in the two before, and the end of the pause.
-- Every replica calls twice in each round, so the largest of the three counts is complete.

local time = redis.call('TIME')
local now, round = time[1] * 1e6 + time[2], math.floor(time[1] / 2)
local answers = {}
for i, key in ipairs(KEYS) do
  local counted_in, size, paused_until = struct.unpack('<ddd', ARGV[1], 24 * i - 23)
  local stored = redis.call('MGET', key)[1]
  if not stored or #stored ~= 40 then stored, counted_in = string.rep('\0', 40), 0 end
  local last_round, this, last, before, pause = struct.unpack('<ddddd', stored)
  if last_round ~= round then this, last, before = 0, this, last end
  if counted_in ~= round then this = this + 1 end
  -- After an outage the others may not have called yet, so the caller's own figure stands in for them.
  if counted_in < round - 1 then last = math.max(last, size) end
  pause = math.max(pause, paused_until)
  local lifetime = string.format('%.0f', math.max(10000, (pause - now) / 1000))
  redis.call('SET', key, struct.pack('<ddddd', round, this, last, before, pause), 'PX', lifetime)
  answers[i] = struct.pack('<ddd', round, math.max(this, last, before), pause)
end
return table.concat(answers)
