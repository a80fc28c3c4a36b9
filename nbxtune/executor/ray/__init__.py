"""The executor for `--ray`: the same workers, on the nodes of a Ray cluster."""
