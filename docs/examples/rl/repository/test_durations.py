import unittest

from durations import parse


class Parse(unittest.TestCase):
    def test_hours_and_minutes(self) -> None:
        self.assertEqual(parse("1h30m"), 5400)
