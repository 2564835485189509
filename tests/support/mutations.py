"""A strategy for functions that damage bytes: a few are changed, put in or taken out."""

from functools import partial

from hypothesis import strategies as st


def _apply(edits, data):
    damaged = bytearray(data)
    for place, removed, inserted in edits:
        at = place % (len(damaged) + 1)
        damaged[at : at + (len(inserted) if removed is None else removed)] = inserted
    return bytes(damaged)


# Small numbers make lengths and widths that are nearly right, which get furthest into a parser.
_BYTES = st.binary(max_size=4) | st.sampled_from([b"\0", b"\1", b"\2", b"\4", b"\10", b"\xff" * 4])
_EDIT = st.tuples(st.integers(0, 255), st.none() | st.integers(0, 8), _BYTES)
mutations = st.lists(_EDIT, min_size=1, max_size=3).map(lambda edits: partial(_apply, edits))
