"""Format the results of a measurement as a summary, tables and a report page.

`sections.build_document` assembles the page. `summary` and `tables` also serve the terminal.
"""
