"""Parses the standard library with `ast`, and prints how many milliseconds that took."""

import ast
import pathlib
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
        ast.parse(source)
    print(1000 * (time.perf_counter() - start))


if __name__ == "__main__":
    main()
