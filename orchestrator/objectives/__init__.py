"""What a search optimizes: scores, costs, promotion, and the selection of a model."""
