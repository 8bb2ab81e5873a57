"""What every layer may use: errors, settings, the log, tracing, and the compiled extension."""
