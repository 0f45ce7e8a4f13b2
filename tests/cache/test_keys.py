"""Keys are what docs/formats.md says."""

import pytest

from logitbank.cache.keys import digest, row_key


@pytest.mark.parametrize("question", ["", "Where?", 'a "b" \\ \n', "腎臓 é \U0001f600"])
def test_a_rows_key_is_the_digest_of_its_pair(question):
    assert row_key(digest(0), question) == digest([digest(0), question])
