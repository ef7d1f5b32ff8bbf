"""What computes a member's scores (backends), and what keeps its episodes' tensors (stores)."""
