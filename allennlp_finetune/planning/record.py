"""The name and version of the run record, which training writes and the report reads."""

RECORD_FILE = "record.jsonl"
RECORD_FORMAT = 2
#: A classifier's or tagger's scores by label, confusions and wrong rows at its best validation.
DETAILS_FILE = "validation_details.json"
DETAILS_FORMAT = 1
