"""One reader for each format of records. Each yields the fields of a record, and its line or row."""
