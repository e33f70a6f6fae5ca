"""What every layer needs: errors, the log, files and child processes."""
