"""One reader for each layout or format of data."""
