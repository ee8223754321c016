"""Views of a run: the terminal, the pages, the HTML report, and the server behind the pages."""
