-- Runs each script that comes in on standard input. It writes out the commands that the script calls and
-- reads their answers. Last it writes ANSWER and the script's result. All of that is in RESP.

local function read()
  local line = io.read() or os.exit()
  local kind, text = line:sub(1, 1), line:sub(2, -2)
  if kind == '+' then return { ok = text } end
  if kind == '-' then return { err = text } end
  local number = tonumber(text)
  if kind == ':' then return number end
  if kind == '$' then return number >= 0 and io.read(number + 2):sub(1, -3) end
  local items = {}
  for i = 1, number do items[i] = read() end
  return items
end

local function bulk(value)
  local text = math.type(value) == 'float' and ('%.17g'):format(value) or tostring(value)
  return '$' .. #text .. '\r\n' .. text .. '\r\n'
end

local function list(items, encode)
  local text = '*' .. #items .. '\r\n'
  for _, item in ipairs(items) do text = text .. encode(item) end
  return text
end

local function encoded(value)
  if not value then return '$-1\r\n' end
  if math.type(value) == 'integer' then return ':' .. value .. '\r\n' end
  if type(value) ~= 'table' then return bulk(value) end
  return value.err and '-' .. value.err .. '\r\n' or list(value, encoded)
end

local function write(...)
  io.write(list({ ... }, bulk)):flush()
end

redis = {}
function redis.error_reply(text) return { err = text } end
function redis.pcall(...)
  write(...)
  return read()
end
function redis.call(...)
  local answer = redis.pcall(...)
  if type(answer) == 'table' and answer.err then error(answer.err) end
  return answer
end

unpack = table.unpack

struct = { unpack = string.unpack }
function struct.pack(format, ...)
  -- `c0` takes a whole string.
  local last = select(-1, ...)
  return string.pack(format:gsub('c0$', function() return 'c' .. #last end), ...)
end

-- The bytes are not MessagePack, but whole numbers come back as integers, as they would from it.
cmsgpack = {}
function cmsgpack.pack(value)
  if type(value) ~= 'table' then return ('%q'):format(math.tointeger(value) or value) end
  local items = {}
  for i, item in ipairs(value) do items[i] = cmsgpack.pack(item) end
  return '{' .. table.concat(items, ',') .. '}'
end
function cmsgpack.unpack(text) return load('return ' .. text)() end

while true do
  local words, result = read(), { err = 'NOSCRIPT No matching script' }
  if words[1] == 'EVAL' then
    local last_key = 3 + tonumber(words[3])
    KEYS, ARGV = { unpack(words, 4, last_key) }, { unpack(words, last_key + 1) }
    result = assert(load(words[2], '=script'))()
  end
  write('ANSWER', encoded(result))
end
