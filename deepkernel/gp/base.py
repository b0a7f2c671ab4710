"""What the closed forms of this part share."""

# Square matrices alive at once.
SOLVE_COPIES, GRADIENT_COPIES = 3, 7
