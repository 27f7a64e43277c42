"""Rows as Parquet files, and size checks that run before Arrow reads one."""
