"""Writes calendar_starts.txt from Python's zoneinfo: `python3 calendar_starts.py > calendar_starts.txt`.

Each line is a quota's period, and then the Unix times at which consecutive periods start. It finds
them by walking through time a quarter of an hour at a step, so it shares no arithmetic with the crate.
"""
from calendar import monthrange
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

CASES = [
    ("America/New_York", "2024-03-01"), ("America/New_York", "2024-10-25"),
    ("America/Santiago", "2023-08-25"), ("America/Havana", "2023-10-28"),
    ("America/Sao_Paulo", "2018-02-10"), ("Asia/Kathmandu", "2024-02-20"),
    ("Australia/Lord_Howe", "2024-03-30"), ("Pacific/Apia", "2011-12-22"), ("UTC", "2023-12-20"),
]

def month_from(day):
    return lambda d: d.year * 12 + d.month - (d.day < min(day, monthrange(d.year, d.month)[1]))

UNITS = [
    ("day", 16, lambda d: d.toordinal()), ("week", 40, lambda d: (d - timedelta(d.weekday())).toordinal()),
    ("month", 430, month_from(1)), ("month from day 17", 430, month_from(17)),
    ("month from day 31", 430, month_from(31)), ("year", 800, lambda d: d.year),
]

for zone, first in CASES:
    start = int(datetime.fromisoformat(first).replace(tzinfo=timezone.utc).timestamp())
    for unit, days, number in UNITS:
        starts, highest = [], None
        for time in range(start, start + days * 86400, 900):
            period = number(datetime.fromtimestamp(time, ZoneInfo(zone)).date())
            if highest is not None and period > highest:
                starts.append(time)
            highest = max(period, highest or period)
        print(f"{unit} in {zone}:", *starts)
