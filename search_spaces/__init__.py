"""What a search can change in a model: sites, options, plans, and their cost."""
