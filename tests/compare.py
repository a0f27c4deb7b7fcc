import msgspec
import numpy as np

_OF_THE_RUN = {"request_id", "num_cached_tokens"}


def assert_same(a, b, where="output"):
    """Two results have the same bits in every field that depends on the request alone."""
    assert type(a) is type(b), f"{where}: {a!r} and {b!r}"
    if isinstance(a, msgspec.Struct):
        for name in a.__struct_fields__:
            if name not in _OF_THE_RUN:
                assert_same(getattr(a, name), getattr(b, name), f"{where}.{name}")
    elif isinstance(a, np.ndarray):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), where
        assert a.tobytes() == b.tobytes(), f"{where}: {a} and {b}"
    elif isinstance(a, list) and a and isinstance(a[0], msgspec.Struct):
        assert len(a) == len(b), where
        for index, pair in enumerate(zip(a, b, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert a == b, f"{where}: {a!r} and {b!r}"
