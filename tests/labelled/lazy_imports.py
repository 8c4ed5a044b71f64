"""Handlers import what they need at their first request, all through the run.

Label: healthy
Part: held out
Trace: --fast
"""

import importlib

from service import background, requests

MODULES = """argparse asyncio csv decimal difflib email.message fractions http.server logging.handlers
pdb pydoc sqlite3 statistics tarfile unittest urllib.request uuid xml.dom.minidom xmlrpc.client zipfile"""

for number in requests(10):
    background(number)
    if number % 80 == 0:
        importlib.import_module(MODULES.split()[number // 80 % 20])
