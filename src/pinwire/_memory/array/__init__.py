"""Array layouts, dtypes, frameworks and DLPack."""
