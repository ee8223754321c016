"""The dashboard in the browser: static files that hold no data, and the JSON documents that they render."""
