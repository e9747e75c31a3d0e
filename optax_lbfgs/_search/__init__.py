"""Line-search methods: optax's searches made safe, and the dense directions."""
