"""Cutting an axis into tiles."""


def even_parts(size: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts, of about `most` each, that cover `size`."""
    parts = max(-(-size // most), 1)
    return min(size, -(-size // (parts * multiple)) * multiple)
