"""The diagnosis of a failure. A cause is reported only if an experiment could refute it."""
