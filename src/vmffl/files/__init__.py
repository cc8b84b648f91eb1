"""Files: reading and writing them safely, the cache, lists, tables, HTML and published models."""
