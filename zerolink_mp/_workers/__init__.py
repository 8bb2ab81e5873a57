"""Pool and the executor over one supervisor, and the contexts, which make those and the channels."""
