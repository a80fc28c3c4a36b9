"""The conditions under which an entry may be served: derived from its proof, and checked at a launch."""
