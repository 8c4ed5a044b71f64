"""Prints the bytes that each line held at the peak of a memray capture, as JSON."""

import collections
import json
import sys

import memray

lines = collections.Counter()
for record in memray.FileReader(sys.argv[1]).get_high_watermark_allocation_records():
    for _, file, line in record.stack_trace(max_stacks=1):
        lines[f"{file}:{line}"] += record.size
json.dump(lines.most_common(5), sys.stdout)
