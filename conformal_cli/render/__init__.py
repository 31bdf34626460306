"""Results as text for people: tables, Markdown, CSV and HTML. Users' text always stays text."""
