"""Methods that choose their own samples from a finite sum. `minimize` drives them."""
