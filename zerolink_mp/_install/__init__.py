"""``install()``: our DataLoader and channels for code that asks torch and the standard library for theirs."""
