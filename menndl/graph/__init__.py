"""Networks as graphs of allow-listed operations: what is stored, costed and built."""
