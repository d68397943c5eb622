"""From maps at several tilts to volumes: alignment and reconstruction."""
