"""Install approved bundles into an image, check what an image holds, and go back."""
