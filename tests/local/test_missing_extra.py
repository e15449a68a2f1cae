import sys

import pytest

from toolwire import ChatToolwire, UsageError


@pytest.mark.parametrize("package", ["torch", "transformers", "llguidance"])
def test_a_missing_extra_is_one_line_that_says_what_to_install(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=r"\A[^\n]*is missing[^\n]*--extra local[^\n]*\Z"):
        ChatToolwire.local()
