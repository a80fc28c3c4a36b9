import pytest

from nbxtune.model.units import (
    format_duration,
    format_size,
    format_time_us,
    parse_duration_s,
    parse_size_bytes,
)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        ("2m", 120),
        ("90s", 90),
        ("1h30m", 5400),
        ("1 h 30 min", 5400),
        ("500ms", 0.5),
        ("2 MIN", 120),
        ("1.5h", 5400),
        ("45", 45),
        (45, 45),
        (1e-05, 1e-05),
        ("1_000s", 1000),
    ],
)
def test_durations(written, seconds):
    assert parse_duration_s(written) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("40GB", 40 * 10**9),
        ("40 GiB", 40 * 2**30),
        ("512mb", 512 * 10**6),
        ("1.5Gi", 3 * 2**29),
        (4096, 4096),
        (4e10, 40 * 10**9),
    ],
)
def test_sizes(written, size):
    assert parse_size_bytes(written) == size


@pytest.mark.parametrize("parse", [parse_duration_s, parse_size_bytes])
@pytest.mark.parametrize(
    "written", ["", "soon", "-1", -1, True, None, "1m30", "1,5m", "2 parsecs", "1e999", "nan"]
)
def test_what_is_no_quantity_gets_an_example(parse, written):
    with pytest.raises(ValueError, match="Write it like"):
        parse(written)


@pytest.mark.parametrize(
    ("show", "amount", "text"),
    [
        (format_time_us, 23.34, "23.3 us"),
        (format_time_us, 1200, "1.20 ms"),
        (format_time_us, 4.1e6, "4.1 s"),
        (format_time_us, 999.7, "1.00 ms"),
        (format_time_us, 99.96, "100 us"),
        (format_time_us, 5e9, "5000 s"),
        (format_size, 0, "0 B"),
        (format_size, 512, "512 B"),
        (format_size, 40e9, "40 GB"),
        (format_size, 2**30, "1.07 GB"),
        (format_duration, 0.25, "250ms"),
        (format_duration, 4.12, "4.1s"),
        (format_duration, 59.99, "1m"),
        (format_duration, 125, "2m5s"),
        (format_duration, 5400, "1h30m"),
    ],
)
def test_formats(show, amount, text):
    assert show(amount) == text
