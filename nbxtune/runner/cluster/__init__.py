"""`--ray`: the same workers on the nodes of a Ray cluster. Only the driver decides and writes."""
