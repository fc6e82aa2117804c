"""One small reader a format. Each gives mappings with the fields of `Episode`, and none unpickles anything."""
