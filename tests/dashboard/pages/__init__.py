"""A package, so that the browser fixture can have package scope."""
