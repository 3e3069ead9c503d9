"""Where a sealed bundle's time and error go. Nothing here runs vendor code."""
