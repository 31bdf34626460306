"""Storage, file formats, tables, chunks and the scan over them."""
