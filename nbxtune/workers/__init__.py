"""The processes that import users' code: the compile pool and the device workers."""
