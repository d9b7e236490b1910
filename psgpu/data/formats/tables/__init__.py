"""CSV, TSV, Parquet and Arrow, from files to samples."""
