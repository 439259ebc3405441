"""Whatever a file holds, a reader gives text that a tokenizer can take, or a UserError."""

import gzip
import json
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from glassformer.errors import UserError
from glassformer.text.account import Account
from glassformer.text.corpus import read_corpus
from glassformer.text.kinds import read_files, read_pairs_file
from glassformer.text.pairs import read_aligned, read_pairs

KEYS = [
    "text",
    "messages",
    "role",
    "content",
    "instruction",
    "input",
    "output",
    "history",
    "en",
    "",
]
values = st.recursive(
    st.sampled_from([None, True, 1, 1.5, "", "user", "a b", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=12,
)
fragments = st.sampled_from(
    [*'\t,;|"\n\r []{}:\x00\ufeff', "a", "好。", "1", "en", "de", "sep=", "# "]
)
texts = st.lists(fragments).map("".join) | st.lists(values.map(json.dumps)).map("\n".join)
files = st.binary() | st.builds(str.encode, texts, st.sampled_from(["utf-8", "utf-16", "gb18030"]))


@settings(max_examples=250)
@given(
    data=files,
    pack=st.sampled_from([bytes, gzip.compress, lambda data: gzip.compress(data)[:-9]]),
    name=st.sampled_from(["a.txt", "a.json", "a.csv"]),
    encoding=st.sampled_from([None, None, "utf-8", "utf-16", "utf-7"]),
    columns=st.sampled_from([None, None, "2,1", "en,de"]),
)
def test_only_user_errors_come_out(tmp_path, data, pack, name, encoding, columns):
    path = tmp_path / name
    path.write_bytes(pack(data))
    with suppress(UserError):
        assert "".join(piece.text for piece in read_corpus([path], encoding)).strip().encode()
    with suppress(UserError):
        pairs = read_pairs(path, columns, encoding)
        assert all(side.encode() and "\n" not in side for side in pairs.sources + pairs.targets)
    with suppress(UserError):
        pairs = read_aligned(path, path, encoding)
        assert pairs.sources == pairs.targets
    with suppress(UserError):
        list(read_files([path], encoding, None, Account()))
    with suppress(UserError):
        read_pairs_file(path, columns, encoding, Account())
