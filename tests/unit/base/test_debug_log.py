import logging
import os
import subprocess
import sys

import pytest

from xla_magics.base.debug_log import Suppressed

SCRIPT = """
import logging
logging.basicConfig(level=logging.DEBUG)
from xla_magics.base.debug_log import Suppressed
with Suppressed(KeyError, doing="reading a setting"):
    {}["lr"]
"""


def test_a_suppressed_error_is_logged_with_its_traceback(caplog):
    with caplog.at_level(logging.DEBUG, "xla_magics"), Suppressed(KeyError, doing="reading"):
        {}["lr"]
    (record,) = caplog.records
    assert record.args == ("reading",) and record.exc_info[0] is KeyError


def test_other_errors_pass():
    with pytest.raises(ValueError), Suppressed(KeyError, doing="reading"):
        int("ten")


@pytest.mark.parametrize(("switch", "times"), [("", 0), ("1", 1)])
def test_only_the_switch_prints_the_log(switch, times):
    environment = os.environ | {"XLA_MAGICS_DEBUG": switch}
    ran = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True)
    assert (ran.returncode, ran.stderr.count(b"KeyError: 'lr'")) == (0, times)
