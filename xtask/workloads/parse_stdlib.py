"""Parses the standard library with `ast`, and prints how many milliseconds that took.

With the argument `walk`, it also visits each node of each tree, as a linter would.
"""

import ast
import pathlib
import sys
import sysconfig
import time
import warnings


def main() -> None:
    warnings.simplefilter("ignore")
    library = pathlib.Path(sysconfig.get_path("stdlib"))
    paths = [path for path in sorted(library.rglob("*.py")) if not {"test", "tests"} & set(path.parts)]
    sources = [path.read_bytes() for path in paths]
    start = time.perf_counter()
    for source in sources:
        tree = ast.parse(source)
        if "walk" in sys.argv[1:]:
            sum(1 for _ in ast.walk(tree))
    print(1000 * (time.perf_counter() - start))


if __name__ == "__main__":
    main()
