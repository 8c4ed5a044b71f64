"""Runs a real program under a tracer, and prints the milliseconds of its work, without the tracer's start.

Usage: programs.py sqlite|compiler|redis [TRACER...]
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path

SQL = """
create table t(n, word);
with recursive c(n) as (select 1 union all select n + 1 from c limit 200000)
insert into t select n, printf('%x', n * 7919) from c;
create index i on t(word);
select length(group_concat(word)) from (select word from t order by n % 1000, word);
"""

SOURCE = """
#include <algorithm>
#include <map>
#include <string>
#include <vector>
size_t count(std::vector<std::string> words) {
    std::map<std::string, std::vector<int>> seen;
    std::sort(words.begin(), words.end());
    for (auto &word : words) seen[word].push_back(word.size());
    return seen.size();
}
"""


def sqlite(tracer: list[str]) -> float:
    command = [*tracer, "sqlite3", ":memory:"]
    printed = subprocess.run(
        command, input=f".timer on\n{SQL}", text=True, capture_output=True, check=True
    ).stdout
    return sum(float(line.split()[3]) for line in printed.splitlines() if line.startswith("Run Time:"))


def compiler(tracer: list[str]) -> float:
    """The compiler proper, since heaptrack follows no children. Its output is open throughout."""
    Path("count.cpp").write_text(SOURCE)
    subprocess.run(["g++", "-E", "count.cpp", "-o", "count.ii"], check=True)
    proper = subprocess.check_output(["g++", "-print-prog-name=cc1plus"], text=True).strip()
    command = [*tracer, proper, "-quiet", "-O2", "-fpreprocessed", "count.ii", "-o", "count.s"]
    Path("count.s").unlink(missing_ok=True)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not Path("count.s").exists() and process.poll() is None:
            time.sleep(0.001)
        start = time.time()
    if process.returncode != 0:
        sys.exit("the compiler has failed")
    return Path("count.s").stat().st_mtime - start


def redis(tracer: list[str]) -> float:
    # The one program is the server under this name.
    Path("redis-server").unlink(missing_ok=True)
    Path("redis-server").symlink_to(shutil.which("redis-check-rdb") or "")
    command = [*tracer, "./redis-server", "--port", "0", "--unixsocket", "redis.sock", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while not Path("redis.sock").exists() and server.poll() is None:
            time.sleep(0.01)
        load = [
            "redis-benchmark",
            "-s",
            "redis.sock",
            "-t",
            "set,get,lpush",
            "-n",
            "100000",
            "-r",
            "100000",
            "-P",
            "16",
        ]
        start = time.perf_counter()
        try:
            subprocess.run(load, stdout=subprocess.DEVNULL, check=True)
            return time.perf_counter() - start
        finally:
            subprocess.run(["redis-cli", "-s", "redis.sock", "shutdown", "nosave"], check=True)


if __name__ == "__main__":
    print(1000 * {"sqlite": sqlite, "compiler": compiler, "redis": redis}[sys.argv[1]](sys.argv[2:]))
