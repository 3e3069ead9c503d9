"""One self-contained page, for whoever must approve a bundle."""
