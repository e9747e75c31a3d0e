"""What the methods that choose their own samples share: a finite sum, and its growth."""
