"""Read the records of a data file: JSON, tables, Parquet and archives."""
