"""From files to rows: sources make documents, the cache stores them, and packing cuts rows."""
