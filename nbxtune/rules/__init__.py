"""Decides from readings alone whether a config is out, or a time can be trusted. Nothing here launches."""
