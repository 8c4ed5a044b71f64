"""Prints each line table of the standard library, with the lines that this interpreter gives for it.

One JSON list a line: the minor version, a place, the first line, the table, and [offset, line] pairs for
both ends of each range.
"""

import dis
import json
import pathlib
import sys
import sysconfig
import types
import warnings


def ranges(code):
    if sys.version_info >= (3, 10):
        return [(start, end, line) for start, end, line in code.co_lines() if start < end]
    starts = list(dis.findlinestarts(code)) + [(len(code.co_code), None)]
    return [(start, end, line) for (start, line), (end, _) in zip(starts, starts[1:]) if start < end]


def dump(code):
    table = code.co_linetable if sys.version_info >= (3, 10) else code.co_lnotab
    expected = [(offset, line) for start, end, line in ranges(code) for offset in {start, end - 2}]
    place = f"{code.co_filename} {code.co_name}"
    print(json.dumps([sys.version_info[1], place, code.co_firstlineno, list(table), expected]))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            dump(constant)


warnings.simplefilter("ignore")
library = pathlib.Path(sysconfig.get_path("stdlib"))
for path in sorted(library.rglob("*.py")):
    if not {"site-packages", "test", "tests"} & set(path.relative_to(library).parts):
        dump(compile(path.read_bytes(), str(path), "exec"))
