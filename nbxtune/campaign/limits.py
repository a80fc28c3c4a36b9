"""How large a campaign may be. Each limit is far above real use, and is checked before anything expands."""

MAX_FILE_BYTES = 4_000_000
MAX_NESTING = 32
MAX_VALUES = 500_000
"""The values in one file, with every alias written out."""
MAX_NAME_LENGTH = 200
MAX_SHAPES = 50_000
"""Listed shapes times dtypes, over all of a campaign's kernels. There are never more keys than this."""
MAX_CONFIGS = 500_000
"""Configs before `where`, over all of a campaign's kernels that are searched exhaustively."""
MAX_UNLISTED_CONFIGS = 10**12
"""The same for the other kernels, whose configs are never listed."""
MAX_SIZE = 2**63 - 1
MAX_SIZES_TRIED = 2_000_000
"""The sizes that may be tried for one kernel, in looking for those that `where` allows."""
