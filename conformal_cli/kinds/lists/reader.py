from conformal_cli.columns.read_lists import ListRows as ListRows
