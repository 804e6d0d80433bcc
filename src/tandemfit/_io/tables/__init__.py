"""The commands' reader of tables: text, Parquet and workbooks."""
