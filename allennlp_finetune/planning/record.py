"""The name and version of the run record, which training writes and the report reads."""

RECORD_FILE = "record.jsonl"
RECORD_FORMAT = 2
