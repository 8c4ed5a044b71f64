"""A job that fails now and then is remembered with its traceback, which holds its input.

Label: leak
Part: tuning
"""

from service import background, requests

ERRORS = []


def convert(number):
    image = bytearray(b"i") * 1_500_000  # LEAK
    if number % 140 == 0:
        raise ValueError(len(image))


for number in requests(12):
    background(number)
    try:
        if number % 10 == 0:
            convert(number)
    except ValueError as error:
        ERRORS.append(error)
