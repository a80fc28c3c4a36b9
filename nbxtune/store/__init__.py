"""The directory of entries: where it is, what an entry holds, and how one is found."""
